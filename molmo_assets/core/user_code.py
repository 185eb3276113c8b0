"""A user's function or class: found by `module:name`, fingerprinted by its source, its faults explained."""

import ast
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module, invalidate_caches
from pathlib import Path
from typing import Any

from molmo_assets.core.code_reading import CodeReader
from molmo_assets.core.digests import fingerprint
from molmo_assets.core.errors import MolmoAssetsError, UsageError, suggest

_OUR_FOLDER = str(Path(__file__).parents[1])
_OUR_TRANSFORMS = "molmo_assets.transforms."
_loaded: dict[tuple[str, str], Any] = {}
"""By reference and fingerprint."""
_loading = threading.RLock()
_modules_beside: set[str] = set()
"""Those that came from beside a recipe. A worker outlives an edit, and serves recipes of other folders."""


class UserCodeError(UsageError):
    pass


@dataclass(frozen=True)
class UserCode:
    reference: str
    folder: Path | None
    """Looked in before Python's path."""
    fingerprint: str
    returns: str = ""
    """A function's return annotation, as written."""
    options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def find(cls, reference: str, folder: Path | None = None, options: Mapping[str, Any] | None = None) -> "UserCode":
        """Runs none of it. What is missing or is not Python shows when it is loaded."""
        read = _read_once if folder is None and reference.startswith(_OUR_TRANSFORMS) else _read
        return cls(reference, folder, *read(reference, folder), options or {})

    def load(self) -> Any:
        with _loading:
            if (key := (self.reference, self.fingerprint)) not in _loaded:
                _loaded[key] = self._import()
            return _loaded[key]

    def __call__(self, episode: Any, label: str) -> Any:
        function = self.load()
        with self._on_the_path(), explaining_user_code(self.reference, f"working on {label}"):
            return function(episode, **self.options)

    def _import(self) -> Any:
        module, _, name = self.reference.partition(":")
        while _modules_beside:
            sys.modules.pop(_modules_beside.pop(), None)
        invalidate_caches()
        with self._on_the_path():
            if not CodeReader(module.partition(".")[0], self.folder).finds(module):
                places = f"in {self.folder} nor " * bool(self.folder)
                raise UserCodeError(f"{self.reference}: there is no module {module}, neither {places}on Python's path.")
            with explaining_user_code(self.reference, "being imported"):
                found = import_module(module)
        if UserCode.find(self.reference, self.folder).fingerprint != self.fingerprint:
            raise UserCodeError(f"{self.reference} was edited during the run, or differs on this machine. Run again.")
        for attribute in name.split("."):
            if not hasattr(found, attribute):
                names = [each for each in dir(found) if not each.startswith("_")]
                raise UserCodeError(
                    f"{self.reference}: there is no '{attribute}' in there. {suggest(attribute, names)}"
                )
            found = getattr(found, attribute)
        return found

    @contextmanager
    def _on_the_path(self) -> Iterator[None]:
        if self.folder is None:
            yield
            return
        before, wrote_bytecode = set(sys.modules), sys.dont_write_bytecode
        sys.path.insert(0, str(self.folder))
        sys.dont_write_bytecode = True  # Python takes an edit of the same size, in the same second, for none.
        try:
            yield
        finally:
            sys.dont_write_bytecode = wrote_bytecode
            sys.path.remove(str(self.folder))
            _modules_beside.update(name for name in sys.modules.keys() - before if self._lies_beside(name))

    def _lies_beside(self, module: str) -> bool:
        """An environment inside the recipe's folder is not beside it."""
        top = Path(self.folder or "", module.partition(".")[0])
        return top.is_dir() or top.with_suffix(".py").is_file()


def _read(reference: str, folder: Path | None) -> tuple[str, str]:
    """Its fingerprint and its return annotation."""
    module, _, name = reference.partition(":")
    reader = CodeReader(module.partition(".")[0], folder)
    with suppress(SyntaxError, ValueError, OSError, ImportError):
        reader.follow(module, name.partition(".")[0])
    first = next(iter(reader.statements.values()), None)
    returns = ast.unparse(first.returns) if isinstance(first, ast.FunctionDef) and first.returns else ""
    return fingerprint(name, reader.dumps()), returns


_read_once = cache(_read)
"""For what is built in, which a process never imports anew. Each step of each shard asks for it."""


@contextmanager
def explaining_user_code(name: str, doing: str) -> Iterator[None]:
    """An episode that our own code refuses on the way is only left out."""
    try:
        yield
    except MolmoAssetsError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [each for each in frames if not each.filename.startswith((_OUR_FOLDER, "<frozen"))]
        theirs = [each for each in theirs if not each.filename.endswith(("contextlib.py", "importlib/__init__.py"))]
        lines = [*traceback.format_list(theirs), *traceback.format_exception_only(error)]
        raise UserCodeError(f"{name} failed while {doing}:\n{''.join(lines).rstrip()}") from None
