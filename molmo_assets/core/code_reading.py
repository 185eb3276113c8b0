"""Finds the statements that a user's function depends on, without running any of them."""

import ast
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_EVERYTHING = "*"
_OURS = __name__.partition(".")[0]


@dataclass
class CodeReader:
    """It follows names through the function's own package and the modules in `folder`. Libraries are left out."""

    package: str
    folder: Path | None
    statements: dict[tuple[str, int], ast.stmt] = field(default_factory=dict)
    """By module and place. The first definition of the name that was asked for comes before its helpers."""
    _followed: set[tuple[str, str]] = field(default_factory=set)
    _modules: dict[str, tuple[ModuleSpec, list[ast.stmt]] | None] = field(default_factory=dict)

    def follow(self, module: str, name: str) -> None:
        if (module, name) in self._followed or (parsed := self._parse(module)) is None:
            return
        self._followed.add((module, name))
        spec, body = parsed
        is_imported = any(bound == name for each in body for bound, _, _ in _imports(each, spec))
        own = {each.name for each in body if isinstance(each, _Definition)}
        own |= {bound for each in body for bound, origin, _ in _imports(each, spec) if self._parse(origin)}
        for place, statement in enumerate(body):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                for bound, origin, original in _imports(statement, spec):
                    if name in (bound, _EVERYTHING) or bound == _EVERYTHING:
                        self._follow_import(module, origin, name if bound == _EVERYTHING else original)
            elif name == _EVERYTHING or _sets(statement, name, spec, by_call=not is_imported) or _calls(statement, own):
                self.statements[module, place] = statement
                for _, origin, original in _imports(statement, spec):
                    self._follow_import(module, origin, original)
                for used in (node.id for node in ast.walk(statement) if isinstance(node, ast.Name)):
                    self.follow(module, used)

    def finds(self, module: str) -> bool:
        return self._locate(module) is not None

    def dumps(self) -> list[str]:
        """Comments, layout and order in the file are no part of them."""
        imports = [f"{module} {name}" for module, name in self._followed if " imports " in module]
        return sorted([*map(ast.dump, self.statements.values()), *imports])

    def _follow_import(self, importer: str, module: str, name: str) -> None:
        self._followed.add((f"{importer} imports {module}", name))
        self.follow(module, name)
        self.follow(f"{module}.{name}", _EVERYTHING)

    def _parse(self, module: str) -> tuple[ModuleSpec, list[ast.stmt]] | None:
        if module not in self._modules:
            # To a built-in transform, the rest of molmo-assets is a library too: else each release would redo its work.
            is_library = module.partition(".")[0] == _OURS and not module.startswith(f"{_OURS}.transforms.")
            spec = None if is_library else self._locate(module)
            is_source = spec and spec.origin and spec.origin.endswith(".py")
            content = Path(spec.origin).read_bytes() if spec and spec.origin and is_source else b""
            self._modules[module] = (spec, ast.parse(content, spec.origin or module).body) if spec else None
        return self._modules[module]

    def _locate(self, module: str) -> ModuleSpec | None:
        top, *below = module.split(".")
        PathFinder.invalidate_caches()
        spec = PathFinder.find_spec(top, [str(self.folder)]) if self.folder else None
        if (spec is None or spec.origin is None) and top == self.package:
            spec = PathFinder.find_spec(top, sys.path) or spec or (None if top in sys.modules else find_spec(top))
            spec = spec or getattr(sys.modules.get(top), "__spec__", None)
        for name in below:
            places = spec and spec.submodule_search_locations
            spec = PathFinder.find_spec(f"{spec.name}.{name}", list(places)) if spec and places else None
        return spec


def _imports(statement: ast.stmt, spec: ModuleSpec) -> Iterator[tuple[str, str, str]]:
    """The name that each import in it binds, the module, and the name in there."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Import):
            yield from ((each.asname or each.name.partition(".")[0], each.name, _EVERYTHING) for each in node.names)
        elif isinstance(node, ast.ImportFrom) and (spec.parent or not node.level):
            origin = resolve_name("." * node.level + (node.module or ""), spec.parent)
            yield from ((each.asname or each.name, origin, each.name) for each in node.names)


def _sets(statement: ast.stmt, name: str, spec: ModuleSpec, *, by_call: bool) -> bool:
    """Whether a top-level statement defines the name, or changes what it holds."""
    if isinstance(statement, _Definition):
        return statement.name == name
    if _is_main_guard(statement):
        return False
    for node in ast.walk(statement):
        if isinstance(node, _Definition) and node.name == name:
            return True
        is_call = by_call and isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
        is_store = isinstance(getattr(node, "ctx", None), ast.Store)
        if (is_call or is_store) and any(isinstance(each, ast.Name) and each.id == name for each in ast.walk(node)):
            return True
    return any(bound == name for bound, _, _ in _imports(statement, spec))


def _calls(statement: ast.stmt, own: set[str]) -> bool:
    """Whether importing the module runs the user's own code here, which may change anything."""
    if isinstance(statement, _Definition):
        called = statement.decorator_list
    else:
        called = [] if _is_main_guard(statement) else [n.func for n in ast.walk(statement) if isinstance(n, ast.Call)]
    return any(isinstance(node, ast.Name) and node.id in own for each in called for node in ast.walk(each))


def _is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__main__" in ast.dump(statement.test)
