import pytest

from molmo_assets.core.errors import FatalError
from molmo_assets.io.documents import read_document, write_document


def test_documents_carry_a_version_and_a_newer_one_is_refused(tmp_path):
    write_document(tmp_path / "a.json", {"x": 1})
    assert read_document(tmp_path / "a.json") == {"x": 1}
    (tmp_path / "a.json").write_text('{"format_version": 99}')
    with pytest.raises(FatalError, match=r"a\.json has format version 99.*Upgrade"):
        read_document(tmp_path / "a.json")


@pytest.mark.parametrize("content", ["", "{", "[]", "{}"])
def test_a_damaged_document_counts_as_absent(tmp_path, content):
    (tmp_path / "a.json").write_text(content)
    assert read_document(tmp_path / "a.json") is None
