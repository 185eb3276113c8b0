import zlib
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from molmo_assets.demo.packing import pack_repo
from molmo_assets.io.checksums import origin_of, trailer_of
from tests.support.commands import cli


@given(st.binary(max_size=90), st.lists(st.integers(0, 120)), st.integers(0, 2**32 - 1))
def test_a_files_origin_does_not_depend_on_its_chunks(content, cuts, origin):
    def in_chunks(whole):
        return [whole[start:end] for start, end in pairwise([0, *sorted(cuts), len(whole) + 120])]

    sealed = content + trailer_of(content, origin)
    assert origin_of(in_chunks(content)) == zlib.crc32(content)
    assert origin_of(in_chunks(sealed)) == origin
    assert origin_of(in_chunks(b"!" + sealed)) == zlib.crc32(b"!" + sealed)


def test_a_repo_of_files_that_we_have_validated_is_fetched_once(hub, houses, project, executor, tmp_path):
    cli("validate", houses, "--no-video")
    pack_repo(houses, tmp_path / "repo")
    hub.publish(tmp_path / "repo")
    keys = {"source": {"parts": [1]}, "validate": {"video": "structure"}}
    assert (project.bare(executor, **keys)["cosmos"], project.bare(executor, **keys)) == (1, {})
