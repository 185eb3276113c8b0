import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from molmo_assets.core.errors import UsageError
from molmo_assets.io.home import Home
from molmo_assets.recipe.reading import read_recipe
from molmo_assets.recipe.registry import register, registered_recipes
from molmo_assets.recipe.settings import Export, Recipe, SourceSettings
from molmo_assets.recipe.values import cameras_for

HEAD = "name: mugs\nsource: {repo: allenai/molmobot-data}\n"
EVERY_KEY = """\
name: mugs
source:
  repo: allenai/molmobot-data
  revision: main
  configs: [FrankaPickAndPlaceOmniCamConfig]
  splits: [train]
  parts: [0]
  max_shards: 2
select: {where: success AND object = 'mug', episodes: 2000, seed: 0, commercial_only: false}
cameras: [wrist_camera_zed_mini]
validate: {video: full, visibility: [[head_camera, pickup_obj]], min_steps: 3, max_invalid: 0.25}
keep_raw: true
disk_budget: 50GB
schedule: "0 2 * * *"
compute: {executor: local, workers: 8, decoder: auto}
exports:
  - {name: policy, format: lerobot, group_by: [robot, fps]}
  - {format: webdataset, buffer: 40s20, resize: 320x576}
  - {format: cosmos, depth: true, to: "s3://bucket/mugs"}
"""


@pytest.fixture
def read(tmp_path):
    def read_text(text, encoding="utf-8"):
        (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
        return read_recipe(tmp_path / "r.yaml")

    return read_text


def test_every_key_is_parsed_to_its_type(read):
    recipe = read(EVERY_KEY)
    assert (recipe.source.parts, recipe.source.max_shards, recipe.select.episodes) == ((0,), 2, 2000)
    assert recipe.validation.visibility == (("head_camera", "pickup_obj"),)
    assert recipe.disk_budget == 50 * 10**9
    assert [export.name for export in recipe.exports] == ["policy", "webdataset", "cosmos"]
    assert recipe.exports[1].resize == (320, 576)


def test_only_name_and_source_are_needed(read):
    recipe = read(HEAD + "validate:\nexports:\n")
    assert (recipe.source.splits, recipe.validation.video, recipe.keep_raw, recipe.exports) == (
        ("train",),
        "full",
        True,
        (),
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows_reads_the_same(read, encoding):
    assert read(EVERY_KEY.replace("\n", "\r\n"), encoding) == read(EVERY_KEY)


@pytest.mark.parametrize(("text", "size"), [("50GB", 50e9), ("50 GiB", 50 << 30), ("1.5 tb", 1.5e12), ("50G", 50e9)])
def test_sizes_may_be_spelt_in_any_usual_way(read, text, size):
    assert read(f"{HEAD}disk_budget: {text}").disk_budget == size


def test_a_choice_may_be_in_any_letter_case(read):
    text = (
        "name: a\nsource: {{folder: b, format: {}}}\nvalidate: {{video: {}}}\ncompute: {{decoder: {}, executor: {}}}\n"
        "exports: [{}, {{format: {}, action: {}, state: {}, group_by: [{}], video: {}, version: {}, preset: {}}}]"
    )
    words = "MolmoBot Sampled PyAV Local Cosmos LeRobot EE_Pose End_Effector FPS Transcode V2.1 GROOT"
    assert read(text.format(*words.split())) == read(text.format(*words.lower().split()))


def test_a_leading_zero_is_not_octal_and_a_tilde_is_the_users_home(read, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "me"))
    source = read("name: a\nsource: {folder: ~/data, max_shards: 010}").source
    assert (source.folder, source.max_shards) == (tmp_path / "me/data", 10)


def test_one_value_stands_for_a_list(read):
    recipe = read(
        "name: a\nsource: {repo: a/b, configs: C, parts: 1}\ncameras: top\nvalidate: {visibility: [top, cup]}\nexports: cosmos"
    )
    assert (recipe.source.configs, recipe.source.parts) == (("C",), (1,))
    assert (cameras_for(recipe.cameras, "rby1"), recipe.validation.visibility) == (("top",), (("top", "cup"),))
    assert recipe.exports[0].format == "cosmos"


def test_cameras_may_be_given_for_each_robot(read):
    cameras = read(HEAD + "cameras: {RBY1: [head_camera]}").cameras
    assert (cameras_for(cameras, "rby1"), cameras_for(cameras, "franka")) == (("head_camera",), None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + "disk_budget: 1,500 GB", "line 3: disk_budget: the comma in '1,500 GB' can be read in two ways."),
        (HEAD + "disk_budget: 1 500 GB", "disk_budget: '1 500 GB' is not a size."),
        (HEAD + "disk_budget: 2 TB and a half", "disk_budget: '2 TB and a half' is not a size."),
        (HEAD + f"disk_budget: {'9' * 18} EB", "but should be less than or equal to"),
        (HEAD + f"select: {{episodes: {'9' * 30}}}", f"select.episodes: it is {'9' * 30}, but should be less than"),
        (HEAD + f"validate: {{min_steps: {'9' * 30}}}", "validate.min_steps: it is 999"),
        (HEAD + "camras: [a]", "line 3: camras: unknown key. Did you mean 'cameras'?"),
        (HEAD + "Validate: {}", "line 3: Validate: unknown key. Did you mean 'validate'?"),
        (
            HEAD + "validate:\n  video: full\n  min_step: 3",
            "line 5: validate.min_step: unknown key. Did you mean 'min_steps'?",
        ),
        (
            HEAD + "exports:\n- format: cosmos\n- {format: radym, acton: x}",
            "line 5: exports[1].acton: unknown key. Did you mean 'action'?",
        ),
        (HEAD + "exports: [{format: cosmo}]", "exports[0].format: 'cosmo' is not a choice. Did you mean 'cosmos'?"),
        (
            HEAD + "validate: {video: off}",
            "validate.video: False is not a choice. Choose from: full, sampled, structure.",
        ),
        (HEAD + "compute: {workers: many}", "compute.workers: it is 'many', but should be a whole number."),
        (HEAD + "compute: {workers: true}", "compute.workers: it is True, but should be a whole number."),
        (
            HEAD + "validate: {max_invalid: 25}",
            "validate.max_invalid: it is 25, but should be less than or equal to 1.",
        ),
        (HEAD + "validate: full", "validate: it is 'full', but should be keys with values."),
        (HEAD + "validate: {visibility: [[a]]}", "validate.visibility: write pairs of camera and object"),
        (HEAD + "cameras: []", "cameras: the list is empty."),
        (HEAD + "cameras: {franca: [a]}", "cameras: 'franca' is not a robot. Did you mean 'franka'?"),
        (HEAD + "exports: [cosmos, cosmos]", "exports[1].name: 'cosmos' is taken"),
        (HEAD + "exports: [{format: cosmos, name: catalog}]", "exports[0].name: 'catalog' is taken"),
        (
            HEAD + "cameras: [top]\nexports: [{format: cosmos, cameras: [tap]}]",
            "'tap' is not among the recipe's own cameras",
        ),
        (HEAD + "exports: [cosmos, {format: radym, name: cosmos_verify}]", "'cosmos_verify' is taken"),
        ("name: a__b\nsource: {repo: a/b}", "could clash with another asset's name"),
        (HEAD + "name: again", "line 3: 'name' is given twice"),
        (HEAD + "file: x", "file: unknown key."),
        (HEAD + "validate:\n\tvideo: full", "Use spaces, not tabs."),
        ("name: ../up\nsource: {repo: a/b}", "name: '../up' cannot name a folder"),
        (
            "name: a\nsource: {repo: a/b, revision: 1234567}",
            "source.revision: it is 1234567, but should be text (put it in quotes).",
        ),
        ("name: a\nsource: {repo: a/b, folder: c}", "source: give exactly one of 'repo' and 'folder'."),
        ("name: a", "source: this key is required."),
        ("", "this is not a recipe."),
        ("[" * 5000, "it is nested more than 20 deep"),
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            "more than 50,000 values",
        ),
        (HEAD + "cameras: &own [*own]", "more than 50,000 values"),
        (HEAD + "#" * 300_000, "larger than 256 KiB"),
        (HEAD + "keep_raw: !!bool maybe", "this is not readable YAML"),
        (f"```yaml\n{HEAD}```", "Remove the ``` lines"),
        (HEAD.replace(": mugs", ":\xa0mugs"), "no-break spaces"),
        (HEAD + "validate: {video: FUL}", "Did you mean 'full'?"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_mistake_names_the_file_the_key_and_the_remedy(read, tmp_path, text, message):
    with pytest.raises(UsageError) as raised:
        read(text)
    assert str(raised.value).startswith(str(tmp_path / "r.yaml"))
    assert message in str(raised.value)


KEYS = st.sampled_from(
    sorted(
        {*Recipe.model_fields, *SourceSettings.model_fields, *Export.model_fields, "validate", "visibility", "franka"}
    )
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 3) | st.floats() | st.sampled_from(["cosmos", "a/b", "~x", "", "1x2"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS | st.integers(0, 1), inner, max_size=4),
)


@given(st.dictionaries(KEYS, VALUES, max_size=3))
def test_any_yaml_gives_a_recipe_or_a_message(tmp_path_factory, keys):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text(yaml.safe_dump({"name": "a", "source": {"repo": "a/b"}} | keys, sort_keys=False))
    try:
        assert isinstance(read_recipe(path), Recipe)
    except UsageError as error:
        assert str(error).startswith(str(path))


@pytest.mark.parametrize("text", [EVERY_KEY, "name: a\nsource: {folder: my data}\ncameras: {franka: [top]}"])
def test_a_registered_recipe_means_what_the_original_did(read, tmp_path, text):
    recipe, home = read(text), Home(tmp_path / "home")
    register(recipe, home)
    (registered,) = registered_recipes(home).recipes
    assert registered.model_dump() == recipe.model_dump()
    assert registered.source.folder in (None, tmp_path / "my data")
