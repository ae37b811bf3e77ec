"""Exports a transformer block with its attentions, as a build's worker does: REQUEST TARGET."""

import json
import sys
from pathlib import Path

from trt_builder.compiler import tasks
from trt_builder.compiler.context import BuildContext
from trt_builder.compiler.request import Request
from trt_builder.core.records import from_plain
from trt_builder.hosts.comfyui.headless import find_comfyui

sys.path.insert(0, str(find_comfyui()))
request = from_plain(Request, json.loads(sys.argv[1]))
survey = BuildContext(request, None, None).survey
choice = next(choice for choice in survey.choices(request.spec) if choice.part == "whole_block")
tasks.export(request, Path(sys.argv[2]), choice, *survey.to_trace(choice, request.spec))
