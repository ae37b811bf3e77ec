"""The script that the build process runs. Its workers import it too, to find the package."""

import gc
import importlib
import importlib.util
import json
import os
import sys
from pathlib import Path

# Importing and tracing make millions of objects that stay, and the collector would walk them again and again.
gc.set_threshold(100_000, 20, 100)

# The host's path finds the host, and replaces this folder, whose modules could shadow others.
sys.path[:] = json.loads(os.environ["TRT_BUILDER_SYS_PATH"])

# Where the host pins a protobuf that ONNX rejects, install.py has given builds packages of their own.
if (_own := Path(__file__).parents[3] / ".packages" / str(sys.implementation.cache_tag)).is_dir():
    sys.path.insert(0, str(_own))
    sys.modules.pop("google", None)  # An old protobuf has put it there at start-up, with only its own folder.

# The pack's root must stay off the path, so the package is loaded by its location.
_spec = importlib.util.spec_from_file_location("trt_builder", Path(__file__).parents[2] / "__init__.py")
assert _spec and _spec.loader
sys.modules["trt_builder"] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules["trt_builder"])

if __name__ == "__main__":
    importlib.import_module("trt_builder.compiler.process.child").main(Path(sys.argv[1]))
