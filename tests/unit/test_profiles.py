import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trt_builder import Profile
from trt_builder.core.errors import BadProfile
from trt_builder.core.profiles import CallShape
from trt_builder.core.records import from_plain, to_json

sides = st.integers(2, 192).map(lambda latent: 8 * latent)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((515, 512), "width 515 is not a multiple of 8. Use 512 or 520"),
        ((512, 0), "height 0 is out of bounds"),
        ((512, 10**9), "from 16 to 8192"),
        (((768, 512, 1024), 512), "min_width 768 is above width 512"),
        (((500, 512, 1024), 512), "^min_width 500 is not a multiple"),
        ((512, (512, 512, 9000)), "^max_height 9000 is out of bounds"),
        ((512, 512, 0), "batch_size 0"),
        ((512, 512, True), "whole number"),
        ((float("nan"), 512), "whole number"),
        (("512", 512), "whole number"),
        (((512, 1024), 512), "the usual and the largest"),
        ((4096, 4096, 8), "Lower the largest size or batch"),
        ((512, 512, 1, (77, 154, 77)), "prompt_tokens"),
    ],
)
def test_an_impossible_profile_is_refused_with_the_remedy(arguments, message):
    with pytest.raises(BadProfile, match=message):
        Profile.of(*arguments)


@settings(derandomize=True, max_examples=100, database=None)
@given(st.builds(CallShape, st.integers(1, 16), sides, sides, st.integers(1, 1000)))
def test_the_profile_around_a_call_covers_it_and_every_smaller_batch(call):
    profile = Profile.around(call)
    assert all(profile.covers(CallShape(n, call.width, call.height, call.tokens)) for n in range(1, call.batch + 1))
    assert not profile.covers(CallShape(call.batch + 2, call.width, call.height, call.tokens))
    assert not profile.covers(CallShape(call.batch, call.width + 8, call.height, call.tokens))
    assert from_plain(Profile, json.loads(to_json(profile))) == profile
