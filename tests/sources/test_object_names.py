import pytest
from hypothesis import given
from hypothesis import strategies as st

from molmo_assets.sources.molmobot.object_names import asset_of, category_of
from molmo_assets.sources.molmobot.scenes import parse_scene_fields, scene_of

HEX = "a1" * 16


@pytest.mark.parametrize(
    ("name", "category", "asset"),
    [
        (f"tomato_{HEX}_1_0_6", "tomato", HEX),
        (f"Coffee_Mug_{'0' * 32}_1_0_6", "coffee_mug", "0" * 32),
        (f"objamug_{HEX}_1_0_4", "mug", HEX),
        (f"obja_{HEX}_2_0_0", None, HEX),
        (f"pickup/0_0/{HEX}", None, HEX),
        (f"place_receptacle/bowl_{HEX}", "bowl", HEX),
        ("place_receptacle/0_0/Bowl_25", "bowl", "Bowl_25"),
        ("Bowl_12", "bowl", "Bowl_12"),
        (None, None, None),
    ],
)
def test_a_name_gives_its_asset_and_its_category_or_else_the_phrases_do(name, category, asset):
    assert (category_of(name), asset_of(name), category_of(name, ["a cup"])) == (category, asset, category or "cup")


@pytest.mark.parametrize(
    "phrases",
    [
        ["Mug"],
        ["white ceramic mug with a blue handle"],
        ["cup", "red mug", "mug on the table"],
        ["red drinking vessel", "mug"],
        ["mug, chipped"],
    ],
)
def test_phrases_agree_on_their_noun(phrases):
    assert category_of(f"pickup/0_0/{HEX}", phrases) == "mug"


def test_phrases_are_the_objects_own_and_the_likeliest_comes_first():
    expressions = {"place_name": "bowl", "pickup_name": [["mug", 0.1], ["red mug", 0.9], ["mug", 0], [], [None, 1]]}
    scene = scene_of({"referral_expressions": expressions, "task_description": "Move the apple"})
    assert (scene.object_phrases, scene.receptacle) == (("red mug", "mug"), "bowl")


@pytest.mark.parametrize("step", ["9" * 400, "9" * 5000, "1e-320", "1e300", "true", "NaN", "-66"])
def test_an_absurd_step_length_is_unknown_and_costs_no_other_field(step):
    scene = scene_of(parse_scene_fields(f'{{"policy_dt_ms": {step}, "task_description": "Go"}}'.encode()))
    assert (scene.fps, scene.instruction) == (None, "Go")


JSON = st.recursive(st.none() | st.floats() | st.integers() | st.text(), st.lists, max_leaves=8)


@given(JSON, JSON, JSON)
def test_any_json_gives_a_scene_whose_category_is_text_or_nothing(name, phrases, step):
    scene = scene_of({"object_name": name, "referral_expressions": {"pickup_name": phrases}, "policy_dt_ms": step})
    assert scene.object != ""
    assert scene.fps is None or 1 / 60 <= scene.fps <= 1000
