import pytest

from molmo_assets.demo.sample import FRANKA
from tests.support.commands import FLAGS, convert
from tests.support.truth import WRIST


@pytest.fixture(scope="session")
def exports(sample_houses, made_once):
    """One small house in every format."""

    def make(folder):
        for format, flags in FLAGS.items():
            convert(sample_houses / FRANKA / "part0/train/house_7", folder / format, format, "--cameras", WRIST, *flags)

    return made_once("every-format", make)
