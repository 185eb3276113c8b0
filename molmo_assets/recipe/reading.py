"""From a YAML file to a Recipe, or to a message with the file, the line, the key and the remedy."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from molmo_assets.core.errors import UsageError, require_utf8_folder, suggest
from molmo_assets.recipe.episode_list import origin_of_list
from molmo_assets.recipe.settings import Export, Recipe, SourceSettings
from molmo_assets.recipe.values import ANY_ROBOT

MAX_RECIPE_BYTES = 256 << 10
MAX_DEPTH = 20
MAX_VALUES = 50_000
"""With each alias counted for all that it stands for."""

_Model = TypeVar("_Model", bound=BaseModel)
_Location = Sequence[str | int]
_PASTED = {
    b"```": "Remove the ``` lines around the recipe.",
    "\N{NO-BREAK SPACE}".encode(): "The file has no-break spaces, as pasted text often does. Use plain ones.",
}
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text (put it in quotes)",
    "path_type": "a path (put it in quotes)",
    "model_type": "keys with values",
    "byte_size": "a size such as 50GB",
    "byte_size_unit": "a size such as 50GB",
}


class _Loader(yaml.SafeLoader):
    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._depth = self._values = 0
        self._weights: dict[int, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        mark, is_alias, before = self.peek_event().start_mark, self.check_event(yaml.AliasEvent), self._values  # type: ignore[no-untyped-call]
        if self._depth == MAX_DEPTH:
            raise yaml.MarkedYAMLError(None, None, f"it is nested more than {MAX_DEPTH} deep", mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        # An alias to a node that is still open would stand for itself.
        self._values += self._weights.get(id(node), MAX_VALUES) if is_alias else 1
        self._weights[id(node)] = self._values - before
        if self._values > MAX_VALUES:
            raise yaml.MarkedYAMLError(None, None, f"it holds more than {MAX_VALUES:,} values", mark)
        return node

    def construct_whole_number(self, node: yaml.ScalarNode) -> int:
        """YAML 1.1 takes 010 for 8, which nobody who writes a shard count means."""
        return int(node.value) if node.value.isdecimal() else self.construct_yaml_int(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # YAML keeps the last of two equal keys in silence, which would drop a setting.
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"'{key.value}' is given twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_whole_number)


def read_recipe(path: Path) -> Recipe:
    """Relative paths are taken from the recipe file's own folder."""
    require_utf8_folder(path)
    given = _parse(path, content := _read_content(path, "recipe"))
    if not isinstance(given, dict):
        raise UsageError(f"{path}: this is not a recipe. It needs at least the keys 'name' and 'source'.")
    if "file" in given:
        raise UsageError(f"{path}: file: unknown key. {suggest('file', _keys_at(()))}")
    try:
        recipe = Recipe.model_validate(given | {"file": path})
    except ValidationError as error:
        raise UsageError(_explain_problems(path, content, error.errors())) from None
    return _anchored(recipe, path.parent)


def _anchored(recipe: Recipe, base: Path) -> Recipe:
    def place(given: Path | str) -> Path:
        found = (base / os.path.expanduser(given)).resolve()  # noqa: PTH111 (Path raises for an unknown ~user)
        require_utf8_folder(found)
        return found

    def placed(export: Export) -> Export:
        to = {"to": str(place(export.to))} if export.to and "://" not in export.to else {}
        return export.model_copy(update=to | ({"like": place(export.like)} if export.like else {}))

    source = recipe.source
    changes: dict[str, Any] = {}
    if source.folder:
        changes["source"] = source.model_copy(update={"folder": place(source.folder)})
    if source.local_dir:
        changes["source"] = source.model_copy(update={"local_dir": place(source.local_dir)})
    if source.catalog and "://" not in source.catalog:
        changes["source"] = changes.get("source", source).model_copy(update={"catalog": str(place(source.catalog))})
    if recipe.select.from_:
        changes["select"] = recipe.select.model_copy(update={"from_": (listed := place(recipe.select.from_))})
        changes["source"] = _as_exported(changes.get("source", source), origin_of_list(listed))
    if recipe.transforms or recipe.columns or recipe.code_folder:
        changes["code_folder"] = place(recipe.code_folder or ".")
    if recipe.exports:
        changes["exports"] = tuple(map(placed, recipe.exports))
    return recipe.model_copy(update=changes)


def _as_exported(source: SourceSettings, origin: dict[str, Any]) -> SourceSettings:
    """Where the recipe does not say otherwise, it reads the commit and the split that an export was made from."""
    stated, inherited = origin.get("source", {}), dict[str, Any]()
    if source.repo and source.repo.lower() == str(stated.get("repo")).lower() and stated.get("commit"):
        inherited["revision"] = str(stated["commit"])
    if origin.get("split") not in (None, "train", "heldout"):
        inherited["splits"] = (origin["split"],)
    return source.model_copy(update={key: inherited[key] for key in inherited.keys() - source.model_fields_set})


def export_from_flags(keys: dict[str, Any]) -> Export:
    return from_arguments(Export, keys, lambda key: f"--{key.replace('_', '-')}")


def from_arguments(model: type[_Model], keys: dict[str, Any], called: Callable[[str], str]) -> _Model:
    """`called` gives the name by which the user knows a key."""
    try:
        return model.model_validate(keys)
    except ValidationError as error:
        problems = (f"{called(str(each['loc'][0]))}: {_explain(each, model)}" for each in error.errors())
        raise UsageError("\n".join(problems)) from None


def read_map(path: Path) -> Any:
    """An export's `map` from a file of its own, with or without that key."""
    given = _parse(path, _read_content(path, "map"))
    return given["map"] if isinstance(given, dict) and list(given) == ["map"] else given


def _parse(path: Path, content: bytes) -> Any:
    try:
        return yaml.load(content, _Loader)
    except (yaml.YAMLError, ValueError, KeyError, AttributeError, IndexError) as error:  # The others: wrong !!tags.
        raise UsageError(_explain_yaml_error(path, content, error)) from None


def _read_content(path: Path, what: str) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_RECIPE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Give the path of a {what} file.") from None
    if len(content) > MAX_RECIPE_BYTES:
        raise UsageError(f"{path}: this is larger than 256 KiB, so it is not a {what}. Check the path.")
    return content


def _explain_yaml_error(path: Path, content: bytes, error: Exception) -> str:
    if isinstance(error, yaml.reader.ReaderError):
        return f"{path}: byte {error.position} is not text ({error.reason}). Save the recipe as UTF-8."
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        found = (remedy for sign, remedy in _PASTED.items() if sign in content)
        remedy = "Use spaces, not tabs." if "'\\t'" in str(error.problem) else next(found, "Correct the YAML there.")
        return f"{path}, line {error.problem_mark.line + 1}: {error.problem}. {remedy}"
    return f"{path}: this is not readable YAML ({error}). Correct it and run again."


def _explain_problems(path: Path, content: bytes, problems: list[ErrorDetails]) -> str:
    root: Any = yaml.compose(content, _Loader)
    lines = []
    # An unknown key often explains a missing one, so it comes first.
    for problem in sorted(problems, key=lambda problem: problem["type"] != "extra_forbidden"):
        location = [part for part in problem["loc"] if part not in (ANY_ROBOT, "[key]", "[list]", "[map]")]
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
        where = f"{path}, line {_line_of(root, location)}: {key}" if location else str(path)
        lines.append(f"{where}: {_explain(problem)}")
    return "\n".join(lines)


def _explain(problem: ErrorDetails, model: type[BaseModel] = Recipe) -> str:
    kind, given, context = problem["type"], problem["input"], problem.get("ctx", {})
    if kind in ("extra_forbidden", "invalid_key"):
        return f"unknown key. {suggest(str(problem['loc'][-1]), _keys_at(problem['loc'][:-1], model))}"
    if kind == "missing":
        return "this key is required. Add it."
    if kind == "value_error":
        return str(context["error"])
    shown = {"dict": "a mapping", "list": "a list"}.get(type(given).__name__) or repr(given)[:80]
    if kind == "literal_error":
        choices = re.findall(r"'([^']+)'", context["expected"])
        return f"{shown} is not a choice. {suggest(given if isinstance(given, str) else shown, choices)}"
    expected = _EXPECTED.get(kind) or problem["msg"].removeprefix("Input should be ")
    return f"it is {shown}, but should be {expected}."


def _keys_at(location: _Location, model: type[BaseModel] = Recipe) -> list[str]:
    for part in location:
        if isinstance(part, str):
            field = next(field for name, field in model.model_fields.items() if (field.alias or name) == part)
            annotation: Any = field.annotation
            model = (get_args(annotation) or (annotation,))[0]
    return [field.alias or name for name, field in model.model_fields.items() if not field.exclude]


def _line_of(node: yaml.Node, location: _Location) -> int:
    line = node.start_mark.line
    for part in location:
        if isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                if key.value == part:
                    line, node = key.start_mark.line, value
                    break
        elif isinstance(node, yaml.SequenceNode) and isinstance(part, int) and part < len(node.value):
            node = node.value[part]
            line = node.start_mark.line
    return int(line) + 1
