import shutil

import pytest

from tests.support.recorded import unpack


@pytest.fixture(scope="session")
def recorded(made_once):
    return made_once("recorded", unpack)


@pytest.fixture
def copy_of(recorded, tmp_path):
    return lambda kind="3.0-av1", name="cubes": shutil.copytree(recorded / kind, tmp_path / name)
