"""Mistakes in the use of what is built in."""

import pytest


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"transforms": ["trim-idle"]}, "Did you mean 'trim_idle'"),
        ({"columns": {"idle": "trim_idle"}}, "'trim_idle' is not a choice"),
        ({"transforms": [{"use": "trim_idle", "wait_s": "1s"}]}, "trim_idle.wait_s: Input should be a valid number"),
        ({"transforms": [{"use": "scale_gripper", "action": [1, 1]}]}, "when open and when closed"),
        ({"columns": ["frozen_camera"]}, "Use `transforms: [drop_frozen]`"),
        ({"transforms": ["paraphrase"], "select": {"holdout": {"by": "instruction"}}}, "into one that is held out"),
    ],
)
def test_a_mistake_is_refused_before_any_work(project, keys, words):
    assert words in project.run(**keys, status=2)["error"]
    assert not project.home.exists()
