"""For each family of models: which blocks it has, and how each is run. Any module here may define one."""

import importlib
import pkgutil

from .family import Family

_MODULES = [importlib.import_module(found.name) for found in pkgutil.walk_packages(__path__, f"{__name__}.")]

FAMILIES = {each.name: each for module in _MODULES for each in vars(module).values() if isinstance(each, Family)}
