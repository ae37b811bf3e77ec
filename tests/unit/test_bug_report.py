import getpass
from pathlib import Path

import pytest

from trt_builder.service.bug_report import anonymous
from trt_builder.store import Store


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (r"No file C:\Users\Ann Lee\Comfy UI\a.sft here", "No file <path> here"),
        ("'/home/ann lee/a.py' has replaced it, and more", "'<path>' has replaced it, and more"),
        (r"\\nas\ann\models and ~/ann/x", "<path>"),
        ("/srv/engines, with 3 GiB free.", "<store>, with 3 GiB free."),
        ("See nvidia.com/drivers or https://download.pytorch.org/whl", None),
        (f"Denied to {getpass.getuser().upper()}.", "Denied to <user>."),
    ],
)
def test_a_report_names_no_path_and_no_user(text, left):
    assert anonymous(text, Store(Path("/srv/engines"))) == (left or text)
