import shutil
import sys
from pathlib import Path

import pytest

from trt_builder.hosts.comfyui.headless import PACK


@pytest.fixture(scope="session", autouse=True)
def on_windows():
    if sys.platform != "win32":
        pytest.skip("`make test-windows` runs these.")


@pytest.fixture(scope="session")
def portable(tmp_path_factory):
    """Laid out as ComfyUI's portable build: a Python that follows a ._pth file, and has no include or libs."""
    root, base = tmp_path_factory.mktemp("portable") / "Comfy UI (ü 模型)", Path(sys.base_prefix)
    (own := root / "python_embeded" / "Lib" / "site-packages").mkdir(parents=True)
    for file in [base / "python.exe", *base.glob("*.dll"), *base.glob("Library/bin/*.dll")]:
        shutil.copy(file, root / "python_embeded")
    path = [base / "Lib", base / "DLLs", ".", own, base / "Lib" / "site-packages", "import site"]
    (root / "python_embeded" / f"python3{sys.version_info.minor}._pth").write_text("\n".join(map(str, path)), "utf-8")
    pack = root / "ComfyUI" / "custom_nodes" / "TRT-Builder"
    for name in ("nodes", "trt_builder"):
        shutil.copytree(PACK / name, pack / name)
    for name in ("__init__.py", "install.py"):
        shutil.copy(PACK / name, pack)
    return root / "python_embeded" / "python.exe", pack
