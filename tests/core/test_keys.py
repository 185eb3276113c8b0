from dataclasses import replace

import pytest

from molmo_assets.core.keys import EpisodeRef

KEY = EpisodeRef("Config", "train", 0, "house_7", "1_of_2", 3)


def test_an_episode_id_never_changes():
    assert KEY.id == "ebbf7cdcf0e92ded"


@pytest.mark.parametrize(
    "change", [{"config": "C"}, {"split": "val"}, {"part": 1}, {"house": "house_70"}, {"batch": "2_of_2"}, {"traj": 4}]
)
def test_each_field_of_the_key_makes_another_episode(change):
    assert replace(KEY, **change).id != KEY.id
