"""Builds a plan on the path for classic TensorRT, whose libraries the tests do not have: GRAPH SHAPE FOLDER.

TensorRT-RTX stands in under that name, as release 11: without what only it has, and without the flags that 11 dropped.
"""

import json
import sys
import types
from pathlib import Path

import tensorrt_rtx
import torch

from trt_builder.backends import tensorrt, tensorrt_library
from trt_builder.backends.tactic import InputRanges


def without(names, source):
    return {name: value for name, value in source.items() if name not in names}


classic = sys.modules["tensorrt"] = types.ModuleType("tensorrt")
vars(classic).update(without({"ComputeCapability", "__name__", "__spec__"}, vars(tensorrt_rtx)), __version__="11.0.0.1")
for flags, dropped in [
    ("BuilderFlag", {"FP16", "BF16", "INT8"}),
    ("NetworkDefinitionCreationFlag", {"EXPLICIT_BATCH"}),
]:
    members = without(dropped, getattr(tensorrt_rtx, flags).__members__)
    setattr(classic, flags, types.SimpleNamespace(**members, __members__=members))
tensorrt_library.installed = lambda: tensorrt_library.CLASSIC

shapes = (tuple(json.loads(sys.argv[2])),)
print(
    len(
        tensorrt.build(
            Path(sys.argv[1]).read_bytes(), InputRanges(*[shapes] * 3), torch.device("cpu"), Path(sys.argv[3])
        )
    )
)
