"""Our kernels, compiled for the cards that users have."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import trt_builder

pytest.importorskip("triton", reason="TRITON IS ABSENT, so our kernels were not compiled.")
INT8, FP8, WITH_COPIES = (
    {
        "_merge",
        "_quantize",
        "_product",
        "_resident_product",
        "_finish",
        "_center",
        "_round",
        "_round_values",
        "_attend_int8",
    }
    | {"_attend_sparse", "_attend_to_the_rest", "_list_attended", "_search_attended"},
    {"_convert"},
    {"_three", "_gated", "_resident_product"},
)


@pytest.mark.parametrize(
    ("card", "kilobytes", "for_one_program", "unused"),
    [
        (75, 64, 64, INT8 | FP8 | WITH_COPIES),  # Triton has no INT8 product there, so the host's serves.
        (86, 100, 99, FP8 | WITH_COPIES),
        (89, 100, 99, WITH_COPIES),
        pytest.param(90, 228, 227, {"_gate"}, marks=pytest.mark.thorough),
        (120, 100, 99, {"_gate"}),
    ],
)
def test_each_kernel_and_tile_fits_in_the_shared_memory(card, kilobytes, for_one_program, unused):
    command = sys.executable, Path(__file__).with_name("compile_for_cards.py"), str(card), str(kilobytes << 10)
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    found = json.loads(subprocess.check_output(command, env=environment))
    source = "".join(file.read_text() for file in Path(trt_builder.__file__).with_name("kernels").rglob("*.py"))
    assert found.keys() == set(re.findall(r"@triton\.jit.*\ndef (\w+)\([^)]*\) -> None", source)) - unused
    assert max(found.values()) <= for_one_program << 10, found


def test_a_kernels_key_in_the_cache_does_not_depend_on_which_ran_before_it():
    """Else the host would compile anew what the tuner has compiled, in the middle of an image."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = (
        "from trt_builder.kernels.launch import hash_callees_first as key;"
        "from trt_builder.kernels.attention import dense, routing;"
        "print(sorted(map(key, [dense._attend_int8, routing._attend_to_the_rest][::{}])))"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", script.format(x)], env=environment) for x in (1, -1)
    )
    assert first == second
