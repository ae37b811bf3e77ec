"""The wording of reasons, and of the report that shows them."""

from collections import Counter

import pytest

from trt_builder.core.reasons import Code, Reason
from trt_builder.runtime.report import Report, left_out


@pytest.mark.parametrize("code", Code)
def test_each_code_makes_a_sentence_and_survives_a_manifest(code):
    reason = code(*["Fact {0}."] * code.value.count("{}"))
    assert reason.sentence.endswith(".") and ".." not in reason.sentence and not reason.sentence[0].islower()
    assert Reason.load(reason.stored) == reason


def test_reasons_within_reasons_start_their_sentences_with_a_capital_but_names_stay():
    reason = Code.NO_ENGINE_FITS("64x64").then(Code.NEAREST_ENGINE("sd1-a", "32 px")).then(Code.BEING_BUILT("sd1-b"))
    assert (
        reason.sentence
        == "No engine fits 64x64. The nearest, sd1-a, covers 32 px. sd1-b is being built in the background."
    )
    assert {Code.NO_ENGINE_FITS, Code.NEAREST_ENGINE, Code.BEING_BUILT} < reason.codes


def test_a_report_gives_its_reasons_as_sentences():
    report = Report(fallbacks=Counter({Code.AUTOCAST(): 2}), eager_work={Code.HOOK("the layer"): ["attn.to_q"]})
    report.remark(left_out(1, Code.OTHER_SETTINGS()))
    assert report.pytorch == {"A node has turned gradients or autocast on.": 2}
    assert report.within_blocks == {"the layer has a forward hook": ["attn.to_q"]}
    assert str(report).splitlines() == [
        "PyTorch: 2 calls. A node has turned gradients or autocast on.",
        "1 block ran in PyTorch: their settings differ from those of the engine.",
        "Within the blocks, attn.to_q stayed in PyTorch: the layer has a forward hook.",
    ]
