"""Prints the requirements of the ComfyUI that the tests will find, without its templates and help pages."""

from trt_builder.hosts.comfyui.headless import find_comfyui

if root := find_comfyui():
    for line in (root / "requirements.txt").read_text(encoding="utf-8").splitlines():
        if not line.startswith(("comfyui-workflow-templates", "comfyui-embedded-docs")):
            print(line)
