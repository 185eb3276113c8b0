"""Lists of ids, as people save them."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from molmo_assets.core.errors import UsageError
from molmo_assets.recipe.episode_list import MAX_LIST_BYTES, read_episode_list

A, B, HASH = "00c0ffee12345678", "1234567890123e45", "f" * 16


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        f"{A}\n{B}",
        f"\r\n{A.upper()} \r\n\r\n\t{B}\r\n{A}\r\n\x1a",
        f"{A}\r{B}\r",
        f"Good épisodes, 2026\n\nEpisode ID\n{A}\n{B}\n",
        f'"episode_id"\n"{A}"\n\'{B}\n',
        f"# from the browser\n{A}  # not {HASH}\n#{HASH}\n{B}, shaky\n",
        f"episode_id\n{A}\nepisode_id\n{B}\n",
        f'[\n  "{A}",\n  "{B}"\n]\n',
        f'content_hash,instruction,episode_id\n{HASH},"mug #2, red",{A}\n,,\n{HASH},,{B}\n',
        f",Episode ID,content_hash\n0,{A},{HASH}\n1,{B},{HASH}\n",
        f"sep=;\nEPISODE_ID;content_hash\n{A};{HASH}\n{B};{HASH}\n",
        f'"house"\t"episode_id"\t"content_hash"\nhouse_1\t{A}\t{HASH}\nhouse_1\t{B}\t{HASH}\n',
    ],
)
def test_a_list_gives_the_same_ids_however_it_was_saved(tmp_path, text, encoding):
    (path := tmp_path / "ids.txt").write_bytes(text.encode(encoding))
    assert read_episode_list(path).ids == [A, B]


@given(
    st.lists(st.text("0123456789abcdef", min_size=16, max_size=16), min_size=1), st.sampled_from(["", "episode_id,x\n"])
)
def test_every_id_is_read_once_and_in_order(tmp_path_factory, ids, header):
    (path := tmp_path_factory.getbasetemp() / "drawn.txt").write_text(header + "\n".join(ids))
    assert read_episode_list(path).ids == sorted(set(ids), key=ids.index)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (f"{A}\n{B[:-1]}\n", f"line 2: '{B[:-1]}' is no episode id"),
        (f"{A[2:]}\n{B}\n", "line 1: 'c0ffee12345678' is no episode id"),
        (f"1.23457E+57\n{A}\n", "line 1: .* A spreadsheet alters"),
        (f"{A}\nhouse_7\n", "line 2: 'house_7' is no episode id"),
        (f"episode_id,note\nmug,x\n{A},y\n", "line 2: 'mug' is no episode id"),
        (f"{A}0\n", "line 1: .* is no episode id"),
        (f"{A},{HASH}\n", "line 1: it has several ids"),
        (f"ids\nepisode_id,content_hash\n{A},x\n,{HASH}\n", "line 4: 'an empty cell'"),
        ("episode_id\n\n", "holds no episode id"),
        ("", "holds no episode id"),
    ],
)
def test_no_line_that_may_be_an_episode_is_passed_over(tmp_path, text, complaint):
    (path := tmp_path / "ids.txt").write_text(text)
    with pytest.raises(UsageError, match=f"ids.txt.*{complaint}"):
        read_episode_list(path)


def test_what_is_no_list_is_refused_with_the_remedy(tmp_path):
    (split := tmp_path / "export/train/franka").mkdir(parents=True)
    pq.write_table(pa.table({"id": [A]}), split.parent / "episodes.parquet")
    (tmp_path / "cut.parquet").write_bytes(b"PAR1")
    with (tmp_path / "video.mp4").open("wb") as large:
        large.truncate(MAX_LIST_BYTES + 1)
    for name, complaint in {
        "absent.txt": "No such file",
        "export": f"not one split of an export. Give {split.parent}.",
        "export/train/franka": f"not one split of an export. Give {split.parent}.",
        "export/train": "has no column episode_id",
        "cut.parquet": "cannot be read",
        "video.mp4": "larger than 128 MiB",
    }.items():
        with pytest.raises(UsageError, match=complaint):
            read_episode_list(tmp_path / name)
