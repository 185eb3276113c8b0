import json
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from molmo_assets.core.names import NameSet
from molmo_assets.io import export_file
from molmo_assets.io.export_file import encoded_files, read_description, read_files, write_export_file

TEXTS = st.text() | st.sampled_from([',\n  "files": {\n', "\n    },\n"])
PIECES = st.lists(st.lists(TEXTS, max_size=4), max_size=5)


def files_of(pieces):
    own = [
        {f"{number}{name}": {"bytes": number, "sha256": "ab"} for name in names} for number, names in enumerate(pieces)
    ]
    return [*own, {"README.md": {"bytes": 1, "sha256": "cd"}}]


@given(PIECES, TEXTS, st.integers(1, 400))
def test_pieces_make_one_indented_document_and_are_read_back(tmp_path_factory, pieces, text, piece_bytes):
    folder, pieces = tmp_path_factory.getbasetemp(), files_of(pieces)
    description = {"name": text, "counts": {"files": 3}, "groups": [{"files": {"a": {"b": 1}}}]}
    files = {name: each for piece in pieces for name, each in piece.items()}
    write_export_file(folder, description, map(encoded_files, pieces))
    whole = {"format_version": 1, **description, "files": files}
    assert (folder / "export.json").read_bytes().decode() == json.dumps(whole, indent=2, ensure_ascii=False) + "\n"
    # As it is; as a mirror has it; and as other tools might save it.
    for indent, more in ((2, {}), (2, {"recipe": "mugs"}), (None, {}), (4, {})):
        (folder / "export.json").write_text(json.dumps(whole | more, indent=indent))
        with mock.patch.object(export_file, "_PIECE_BYTES", piece_bytes):
            assert description.items() <= read_description(folder).items()
            assert [each for piece in read_files(folder) for each in piece.items()] == list(files.items())


def test_a_long_list_comes_in_short_pieces_and_a_cut_is_noticed(tmp_path):
    write_export_file(tmp_path, {}, map(encoded_files, files_of([map(str, range(60_000))])))
    lengths = list(map(len, read_files(tmp_path)))
    assert (sum(lengths), max(lengths) < 40_000) == (60_001, True)
    (tmp_path / "export.json").write_bytes((tmp_path / "export.json").read_bytes()[:-200])
    with pytest.raises(ValueError, match="unexpected end"):
        list(read_files(tmp_path))


@given(PIECES, PIECES, st.lists(TEXTS))
def test_a_name_set_agrees_with_a_set(first, second, others):
    names, held = NameSet(first), [name for piece in first + second for name in piece]
    names.update(map(names.lacking, second))
    assert names.lacking(held + others) == [name for name in others if name not in held]
