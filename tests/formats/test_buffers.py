from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from molmo_assets.core.errors import UsageError
from molmo_assets.formats.webdataset.buffers import Buffer


@pytest.mark.parametrize(
    ("text", "first_and_last"),
    [
        ("3", [(0, 3), (4, 7), (8, 9)]),
        ("0s4", [(0, 0), (4, 4), (8, 8)]),
        ("4", [(0, 4), (5, 9)]),
        ("-1", [(0, 9)]),
        ("40", [(0, 9)]),
        ("40_fixed", []),
        ("3s2", [(0, 3), (2, 5), (4, 7), (6, 9)]),
        ("3_fixed", [(0, 3), (4, 7)]),
        ("3_pad", [(0, 3), (4, 7), (8, 11)]),
        ("3pl", [(0, 3), (4, 7), (8, 11)]),
        ("3pl1", [(0, 3), (4, 7), (8, 10)]),
        ("3pf2", [(-2, 1), (2, 5), (6, 9)]),
        ("3cf1_cl2", [(1, 4), (5, 7)]),
        ("3s3pf1cf2_cl1_pad", [(1, 4), (4, 7), (7, 10)]),
        ("3s4_p2", [(0, 5), (4, 9)]),
        ("4_p2", [(0, 6), (7, 13)]),
        ("-1pf1pl2", [(-1, 11)]),
        ("3cf6_cl4", []),
    ],
)
def test_windows_of_ten_frames(text, first_and_last):
    assert [(window[0], window[-1]) for window in Buffer.parse(text).windows(10)] == first_and_last


@pytest.mark.parametrize(
    "text", ["", "s20", "40s", "40s0", "40x", "40s2s3", "-2", "-1s4", "40_r0", "40 s20", "99999", "40s20_"]
)
def test_a_bad_string_is_explained(text):
    with pytest.raises(UsageError, match=f"buffer: '{text}' .* as in 40s20_pad"):
        Buffer.parse(text)


@given(st.text("0123456789-_sfplcradixe", max_size=12))
def test_any_string_is_a_buffer_or_a_message(text):
    try:
        assert all(len(window) > 0 for window in Buffer.parse(text).windows(30))
    except UsageError as error:
        assert str(error).startswith("buffer: ")


SMALL = st.integers(0, 6)


@given(
    st.integers(1, 60),
    st.integers(0, 20),
    st.integers(1, 21),
    SMALL,
    SMALL,
    SMALL,
    SMALL,
    st.sampled_from(["", "_pad", "_fixed"]),
)
def test_windows_follow_the_grammar(frames, size, stride, pf, pl, cf, cl, ending):
    windows = Buffer.parse(f"{size}s{stride}pf{pf}pl{pl}cf{cf}_cl{cl}{ending}").windows(frames)
    timeline = list(range(cf - pf, frames - cl + pl)) if cf + cl < frames else []
    # The same thing said slowly: walk on until a window has reached the end.
    expected = []
    for start in range(0, len(timeline), stride):
        piece = timeline[start : start + size + 1]
        if len(piece) == size + 1 or ending != "_fixed":
            expected.append(list(range(piece[0], piece[0] + size + 1)) if ending == "_pad" else piece)
        if piece[-1] == timeline[-1]:
            break
    assert [list(window) for window in windows] == expected


@given(st.integers(1, 80), st.integers(0, 20), st.integers(1, 9), st.integers(0, 3))
def test_random_windows_are_distinct_inside_the_episode_and_seeded(frames, size, count, seed):
    buffer = Buffer.parse(f"{size}_r{count}")
    windows = buffer.windows(frames, seed)
    assert len(windows) == min(count, max(1, frames - size))
    assert all(window[0] >= 0 and window[-1] < frames and len(window) == min(frames, size + 1) for window in windows)
    assert all(before.start < after.start for before, after in pairwise(windows))
    assert windows == buffer.windows(frames, seed)
    assert buffer.windows(500, seed) != buffer.windows(500, seed + 1)
