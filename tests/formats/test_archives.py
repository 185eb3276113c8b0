import tarfile

from hypothesis import example, given
from hypothesis import strategies as st

from molmo_assets.formats.archives import tar_header


@given(st.text("ab.(-1,0)/ é", min_size=1, max_size=110), st.integers(0, 2**34))
@example("~" * 100, 8**11 - 1)
@example("~" * 101, 0)
@example("a", 8**11)
def test_a_tar_header_has_the_bytes_that_the_standard_library_gives(name, size):
    usual = tarfile.TarInfo(name)
    usual.size = size
    assert tar_header(name, size) == usual.tobuf(tarfile.PAX_FORMAT)
