"""What a pass writes into an image's info text. It needs no host."""

from collections import Counter
from types import SimpleNamespace

import pytest

from trt_builder.core.reasons import Code
from trt_builder.hosts.webui import passes, running
from trt_builder.runtime.report import Report
from trt_builder.runtime.selection import Preferences


@pytest.mark.parametrize("path", ["/home/Ann Lee/my models", r"C:\Users\Ann Lee\models", r"\\server\Ann Lee"])
def test_reasons_stay_out_of_the_info_text(monkeypatch, capsys, path):
    reasons = Counter({Code.STORE_UNREADABLE(path): 2, Code.NOT_BOUND(f"OSError: {path!r}"): 1})
    report = Report(Counter({"sd1-64x64-torch-01234567": 4}), reasons, remarks=[Code.LEFT_OUT("1 block", path)])
    monkeypatch.setattr(running, "adapter", lambda: SimpleNamespace(network=lambda model: model))
    monkeypatch.setattr(passes.Pass, "_begin", lambda *arguments: report)
    processing = SimpleNamespace(extra_generation_params={}, comments={})
    one = passes.Pass(processing, Preferences())
    one.before_step(SimpleNamespace)
    one.after_step(is_last=True)
    assert processing.extra_generation_params == {"TensorRT": "sd1-64x64-torch-01234567 (4 calls) PyTorch (3 calls)"}
    assert path in next(iter(processing.comments)) and path in capsys.readouterr().out
