"""The script of one phase. It loads the pack as ComfyUI does, and sets ComfyUI up before torch is imported."""

import importlib
import importlib.util
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

PACK = "trt_builder_pack"


def _module(name: str) -> Any:
    return importlib.import_module(f"{PACK}.trt_builder.{name}")


def main(phase: str, folder: Path, comfyui: Path) -> None:
    sys.path[:] = [path for path in sys.path if Path(path) != Path(__file__).parent]
    spec = importlib.util.spec_from_file_location(PACK, Path(__file__).parents[2] / "__init__.py")
    assert spec and spec.loader
    pack = sys.modules[PACK] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(pack)
    errors = _module("core.errors")
    try:
        plain = json.loads((folder / "options.json").read_text(encoding="utf-8"))
        options = _module("core.records").from_plain(_module("bench.options").Options, plain)
        headless = _module("hosts.comfyui.headless")
        headless.start(comfyui, options.backend == "onnxruntime" or not headless.has_gpu(), options.dynamic_vram)
        result = _module("bench.phases").run_phase(phase, options, folder, pack.NODE_CLASS_MAPPINGS)
    except Exception as error:
        if not isinstance(error, errors.TRTBuilderError):
            traceback.print_exc()
        result = {"error": errors.summary(error)}
    (folder / f"{phase}.json").write_text(json.dumps(result), encoding="utf-8")
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
