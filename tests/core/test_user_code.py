"""Which edits change a function's fingerprint."""

import pytest

from molmo_assets.core.code_reading import CodeReader
from molmo_assets.core.user_code import UserCode

FILES = {
    "mine.py": """
import numpy as np
import tables_of
from helpers import scale
LIMITS = {"arm": 1}
LIMITS["hand"] = 2
def set_up():
    LIMITS["base"] = -1
set_up()
def listed(function):
    LIMITS["leg"] = function()
@listed
def leg():
    return -2
class Gain:
    value = 3
def unrelated():
    return 4
def trim(episode, share=5):
    from late import offset
    return np.float32(scale(LIMITS["arm"]) * Gain.value + offset + tables_of.ROW)  # six
""",
    "helpers.py": "FACTOR = 7\ndef scale(x):\n    return FACTOR * x\ndef other():\n    return 8\n",
    "late.py": "offset = 9\n",
    "tables_of.py": "ROW = 0\n",
}


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        *((old, f"{old}1", True) for old in ("= 2", "= 3", "=5", "= 7", "= 9", "= 0", "-1", "-2")),
        ("import numpy as np", "import torch as np", True),
        ("return 4", "return 41", False),
        ("return 8", "return 81", False),
        ("# six", "# seven", False),
    ],
)
def test_an_edit_counts_only_if_the_function_depends_on_it(tmp_path, old, new, counts):
    def fingerprint(old, new):
        for name, text in FILES.items():
            (tmp_path / name).write_text(text.replace(old, new))
        return UserCode.find("mine:trim", tmp_path).fingerprint

    assert (fingerprint(old, old) != fingerprint(old, new)) == counts


def test_a_built_in_transform_is_read_once(monkeypatch):
    first = UserCode.find("molmo_assets.transforms.trimming:trim_idle")
    monkeypatch.setattr(CodeReader, "follow", lambda *_: pytest.fail("it was read again"))
    again = UserCode.find(first.reference, options={"wait_s": 2})
    assert (again.fingerprint, again.options) == (first.fingerprint, {"wait_s": 2})
