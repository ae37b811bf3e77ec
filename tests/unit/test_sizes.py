import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trt_builder import Profile
from trt_builder.core.errors import BadProfile
from trt_builder.core.sizes import parse_profile

TIMES, DASH = "\N{MULTIPLICATION SIGN}", "\N{EN DASH}"


@pytest.mark.parametrize(
    "text", ["1024x768", "1024X768", f"1024 {TIMES} 768", " 1024*768 px", "1024 by 768", "\uff11024\N{NBSP}x768"]
)
def test_one_size(text):
    assert parse_profile(text) == Profile.of(1024, 768)


@pytest.mark.parametrize(
    ("text", "width", "height"),
    [
        ("512", 512, 512),
        ("512-1024", (512, 512, 1024), (512, 512, 1024)),
        (f"512 {DASH} 768 {DASH} 1024", (512, 768, 1024), (512, 768, 1024)),
        ("512 to 768 x 1024", (512, 512, 768), 1024),
        ("512x768-1024x1536", (512, 512, 1024), (768, 768, 1536)),
    ],
)
def test_ranges(text, width, height):
    assert parse_profile(text, "1..4") == Profile.of(width, height, (1, 1, 4))


@pytest.mark.parametrize("text", ["", "512x", "-512", "1,024", "512.0", "512x512x3", "512 512", "nan", "9" * 5000])
def test_what_is_unclear_is_refused(text):
    with pytest.raises(BadProfile, match="not understood"):
        parse_profile(text)


@settings(derandomize=True, max_examples=300)
@given(st.text("01258x-. to\N{SUPERSCRIPT TWO}\N{ARABIC-INDIC DIGIT EIGHT}", max_size=12))
def test_any_text_is_a_profile_or_a_clear_error(text):
    try:
        assert parse_profile(text).width.min % 8 == 0
    except BadProfile as error:
        assert str(error).endswith(".")
