"""Sets Windows' Python up under Wine, from conda-forge and PyPI, and runs it with the arguments that are given."""

import os
import shutil
import subprocess
import sys

from trt_builder.hosts.comfyui.headless import PACK, find_comfyui

HOME = PACK / ".venv" / "windows"
PYTHON, PREFIX = HOME / "python", HOME / "wine"
SYSTEM = PREFIX / "drive_c/windows/system32"
TORCH = "torch==2.14.*"  # One for which there is a triton-windows.
LINKER = "x86_64-w64-mingw32-ld"
ENVIRONMENT = os.environ | {"WINEPREFIX": str(PREFIX), "WINEDEBUG": "-all", "KMP_AFFINITY": "disabled"}


def run(*command, **options):
    subprocess.run(command, check=True, env=ENVIRONMENT, **options)


def set_up():
    if missing := [name for name in ("wine", "micromamba", LINKER) if not shutil.which(name)]:
        sys.exit(
            f"{missing[0]} is absent. Install micromamba, and Debian's wine, wine64 and binutils-mingw-w64-x86-64."
        )
    print(f"Setting up Windows' Python in {HOME}. This takes a few minutes.", flush=True)
    shutil.rmtree(HOME, ignore_errors=True)
    HOME.mkdir()
    run("wine", "winecfg", "-v", "win10")
    run("micromamba", "create", "-qy", "-p", PYTHON, "--platform", "win-64", "-c", "conda-forge", "python=3.12", "pip")
    # Wine has these libraries itself, and no WMI that Python could ask. Its own C runtime lacks what NumPy needs.
    for path in [*PYTHON.rglob("api-ms-win-*.dll"), PYTHON / "DLLs/_wmi.pyd"]:
        path.unlink()
    shutil.copy(PYTHON / "ucrtbase.dll", SYSTEM)
    (PYTHON / "Lib/sitecustomize.py").write_text("import _winapi\ndel _winapi.CopyFile2  # Wine 8 lacks it.\n")
    # Wine 8 lacks this one, which wheels written in Rust load.
    (HOME / "random.def").write_text("LIBRARY bcryptprimitives\nEXPORTS\nProcessPrng=advapi32.SystemFunction036\n")
    run(LINKER, "--shared", "-e", "0", "-o", SYSTEM / "bcryptprimitives.dll", HOME / "random.def")
    hosts = subprocess.check_output([sys.executable, PACK / "tests/host_requirements.py"])
    install = sys.executable, "-m", "uv", "pip", "install", "-q", "--system-certs", "--python-version", "3.12"
    where = "--python-platform", "windows", "--target", PYTHON / "Lib/site-packages"
    ours = "-r", PACK / "requirements.txt", TORCH, "onnxruntime", "pip", "pytest"
    run(*install, *where, *ours, "-r", "-", input=hosts)
    (HOME / "ready").touch()


if __name__ == "__main__":
    if not (HOME / "ready").exists():
        set_up()
    ENVIRONMENT |= {"WINEDLLOVERRIDES": "ucrtbase=n,b;winedbg.exe=d", "WINEPATH": str(PYTHON / "Library/bin")}
    ENVIRONMENT |= {"COMFYUI_PATH": f"Z:{comfyui}"} if (comfyui := find_comfyui()) else {}
    # Python under Wine takes only pipes for its standard streams.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["wine", PYTHON / "python.exe", *sys.argv[1:]], env=ENVIRONMENT, **pipes) as python:
        while said := python.stdout.read1():
            os.write(1, said)
    sys.exit(python.returncode)
