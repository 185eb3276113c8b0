import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from molmo_assets.sources.molmobot.scenes import scene_of
from molmo_assets.transforms.phrases import paraphrases

PHRASES = {"pickup_name": [["red mug", 0.75], ["mug on a mat", 0.25]], "place_name": [["bowl", 0.5], ["dish", 0.5]]}


def said(instruction, phrases=PHRASES, **more):
    return dict(paraphrases(scene_of({"task_description": instruction, "referral_expressions": phrases, **more})))


def test_each_role_takes_its_own_phrases_as_often_as_the_source_says():
    found = said("Pick up the mug on a mat and place it in or on the bowl")
    assert found["Put the red mug in or on the dish"] == pytest.approx(0.75 * 0.5 / 6)
    assert len(found) == 6 * 2 * 2
    assert all(" in or on the " in text and text.endswith(("bowl", "dish")) for text in found)


def test_next_to_never_becomes_in():
    found = said("Pick up the red mug and place it next to the bowl.")
    assert all(" next to the " in text or " beside the " in text for text in found)
    assert "Put the mug on a mat beside the dish" in found


@pytest.mark.parametrize(("task", "places"), [("pick_and_place", []), ("pick_and_place_color", ["green bowl"])])
def test_a_name_that_says_more_than_the_phrases_is_kept(task, places):
    phrases = PHRASES | {"place_name": ["bowl", *places]}
    found = said("Pick up the red mug and place it in or on the green bowl", phrases, task_type=task)
    assert len(found) == 6 * 2
    assert all(text.endswith("the green bowl") for text in found)


@pytest.mark.parametrize("instruction", ["Pull the door open", "Pick up the red mug and shake it", "Pick up the {x}"])
def test_an_instruction_that_is_not_understood_stays(instruction):
    assert said(instruction) == said(instruction, {}) == {instruction: 1.0}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.text(max_size=8), st.floats() | st.none() | st.integers()).map(list), max_size=4))
def test_any_phrases_give_probabilities_that_sum_to_one(others):
    found = said("Open the box", {"pickup_obj_name": [["box", 0], *others]})
    assert sum(found.values()) == pytest.approx(1)
    assert min(found.values()) > 0
