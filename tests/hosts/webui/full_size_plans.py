"""Builds a ranged TensorRT plan for each part of SD 1.5, and prints their number. It runs in the host's own Python."""

import functools
import importlib
import json
import os
import runpy
import sys
from pathlib import Path

HOSTS_PACKAGES = "", "packages_3rdparty", "modules_forge/packages"
pack, root = map(Path, sys.argv[1:])
os.environ["TRT_BUILDER_SYS_PATH"] = json.dumps([*sys.path, *(str(root / name) for name in HOSTS_PACKAGES)])
runpy.run_path(str(pack / "trt_builder/compiler/process/launch.py"))


def main():
    import torch

    from trt_builder import Profile
    from trt_builder.backends import tensorrt
    from trt_builder.backends.tactic import InputRanges
    from trt_builder.compiler.export import export_part
    from trt_builder.compiler.factory import factory_for
    from trt_builder.compiler.shape_analysis import EXPORT_CALL, ShapeAnalysis
    from trt_builder.models import FAMILIES

    name = "forge" if (root / "modules_forge").is_dir() else "webui"
    architecture, settings = importlib.import_module("trt_builder.bench.other_hosts").sd15(name, root, "float16")
    source = factory_for(name, settings)
    network = source.network(architecture)
    analysis = ShapeAnalysis(
        network, FAMILIES[architecture.family], functools.partial(source.call, network, architecture)
    )
    profile = Profile.of((512, 512, 1024), (512, 512, 1024))
    calls = EXPORT_CALL, profile.smallest_call, profile.usual_call, profile.largest_call
    parts = {uses[0].part: uses for uses in zip(*map(analysis.uses, calls), strict=True) if uses[0].part != "attention"}
    for use, *corners in parts.values():
        part = FAMILIES[architecture.family].part(use.part)
        graph = export_part(architecture, network.get_submodule(use.block), part, use.shapes)
        assert tensorrt.build(graph, InputRanges(*(corner.shapes for corner in corners)), torch.device("cpu"), root)
    print(len(parts))


main()
