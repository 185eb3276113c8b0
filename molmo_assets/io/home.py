"""The home folder: where each thing that molmo-assets stores is kept."""

import os
from dataclasses import dataclass
from pathlib import Path

from molmo_assets.core.errors import UsageError, require_utf8_folder
from molmo_assets.io.locks import FileLock

HOME_VARIABLE = "MOLMO_ASSETS_HOME"


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def locate(cls, given: str | os.PathLike[str] | None = None) -> "Home":
        root = Path(given or os.environ.get(HOME_VARIABLE) or "molmo-home").expanduser().resolve()
        require_utf8_folder(root)
        if root.exists() and not root.is_dir():
            raise UsageError(f"{root} is a file, so it cannot be the home. Give --home a folder.")
        return cls(root)

    @property
    def dagster(self) -> Path:
        return self.root / "dagster"

    @property
    def recipes(self) -> Path:
        return self.root / "recipes"

    @property
    def catalog(self) -> Path:
        return self.root / "catalog"

    @property
    def state(self) -> Path:
        """Receipts and other small records of finished work."""
        return self.root / "state"

    def recipe_state(self, recipe: str) -> Path:
        return self.state / "recipes" / recipe

    def export(self, recipe: str, export: str) -> Path:
        return self.root / "exports" / recipe / export

    def trainer(self, recipe: str) -> Path:
        return self.root / "trainer" / recipe

    def run_lock(self, recipe: str) -> FileLock:
        """Held by `molmo-assets run`."""
        return self.lock(f"recipes/{recipe}")

    def lock(self, name: str) -> FileLock:
        """A lock between processes, which the system releases when its holder dies."""
        path = self.state / "locks" / f"{name}.lock"
        path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(path)
