"""Text for a bug report, with no path and no user name in it."""

import getpass
import platform
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from .. import __version__
from ..store import Store

# A path may have spaces, so all up to its last separator goes.
_PATH = re.compile(r"""(?<![\w.>/:])(?:[A-Za-z]:[\\/]|\\\\|~?/(?=\w))(?:[^\n'"]*[\\/])?[^\s'",;)]*""")


def bug_report(sections: dict[str, Iterable[object]], store: Store) -> str:
    """Return the report's text. `sections` has the lines under each title."""
    lines = [f"TRT Builder {__version__} on {platform.system()} {platform.release()}"]
    for title, own in sections.items():
        lines += ["", f"{title}:", *map(str, own)]
    return anonymous("\n".join(lines), store)


def anonymous(text: str, store: Store) -> str:
    text = _PATH.sub("<path>", text.replace(str(store.home), "<store>").replace(sys.executable, "python"))
    names = {Path.home().name}
    with suppress(OSError, KeyError):
        names.add(getpass.getuser())
    for name in filter(None, names):
        text = re.sub(rf"\b{re.escape(name)}\b", "<user>", text, flags=re.IGNORECASE)
    return text
