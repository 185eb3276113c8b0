from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from molmo_assets.core.errors import FatalError
from molmo_assets.io import disk_dict
from molmo_assets.io.disk_dict import DiskDict

NAMES = st.lists(st.sampled_from("a/é日\udcff"), min_size=1, max_size=3).map("".join)
"""The last letter is a byte of a file's name that is not UTF-8."""


@given(st.lists(st.tuples(NAMES, st.none() | st.integers(0, 9))), NAMES)
def test_it_answers_as_a_dict_does(items, asked):
    with mock.patch.object(disk_dict, "_ROWS_AT_ONCE", 2):
        ours, plain = DiskDict(items), dict(items)
        assert list(ours.items()) == sorted(plain.items(), key=lambda each: each[0].encode(errors="surrogateescape"))
        assert (len(ours), asked in ours, ours.get(asked)) == (len(plain), asked in plain, plain.get(asked))
        ours.update((name, "changed") for name in ours)
        assert dict(ours.items()) == dict.fromkeys(plain, "changed")


def test_after_a_full_disk_it_answers_nothing():
    names = DiskDict([("kept", 1)])
    names._run("PRAGMA max_page_count = 5")
    with pytest.raises(FatalError, match=r"disk is full.*Set TMPDIR"):
        names.update((f"name {number}", number) for number in range(10_000))
    with pytest.raises(FatalError, match="disk is full"):
        list(names)
