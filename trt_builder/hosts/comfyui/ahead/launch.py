"""The script that starts ComfyUI by its own main.py, and hands over to the copy of the pack that this has loaded."""

import importlib
import json
import os
import runpy
import sys
from contextlib import suppress
from pathlib import Path

if __name__ == "__main__":
    order, *sys.argv = sys.argv[1:]
    sys.path[:] = [str(Path(sys.argv[0]).parent), *(x for x in sys.path if Path(x) != Path(__file__).parent)]
    sys.argv.append("--quick-test-for-ci")  # It then exits where it would open its port, with all else running.
    with suppress(SystemExit):
        runpy.run_path(sys.argv[0], run_name="__main__")
    if not hasattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance"):
        sys.exit(1)
    try:
        pack = sys.modules["nodes"].NODE_CLASS_MAPPINGS["BuildTRTEngine"].__module__.removesuffix(".nodes.build")
        session = importlib.import_module(f"{pack}.trt_builder.hosts.comfyui.ahead.session")
    except (KeyError, ImportError):
        error = "This ComfyUI has not loaded TRT Builder, or an earlier release. Install this one in its custom_nodes."
        print(f"\n{json.dumps({'error': error})}", flush=True)
        os._exit(0)
    session.main(Path(order))
