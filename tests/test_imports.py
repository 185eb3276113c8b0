import ast
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import molmo_assets

PACKAGE = Path(molmo_assets.__file__).parent
LAYERS = [
    "core",
    "io",
    "recipe",
    "video",
    "compute",
    "validation",
    "sources",
    "transforms",
    "catalog",
    "formats",
    "engine",
    "pipeline",
    "loaders",
    "viewer",
    "browser",
    "defs",
    "demo",
    "cli",
]
ENTRY_POINTS = {"__init__.py", "__main__.py"}


def layer(name):
    """The package's own `__init__` has the version, which they all may import."""
    return LAYERS.index(name) if name in LAYERS else -1


def imports():
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                yield from ((path.relative_to(PACKAGE), f"{node.module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((path.relative_to(PACKAGE), alias.name) for alias in node.names)


def test_every_folder_has_a_place_in_the_order():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)


def test_imports_point_upward_only():
    ours = [
        (path, name) for path, name in imports() if name.startswith("molmo_assets.") and str(path) not in ENTRY_POINTS
    ]
    assert len(ours) > 100
    assert [(str(path), name) for path, name in ours if layer(name.split(".")[1]) > layer(path.parts[0])] == []


def test_no_module_imports_itself_by_way_of_others():
    def module(parts):
        return ".".join(parts).removesuffix(".__init__")

    modules = {module(path.relative_to(PACKAGE.parent).with_suffix("").parts) for path in PACKAGE.rglob("*.py")}
    needs = defaultdict(set)
    for path, name in imports():
        if (needed := name if name in modules else name.rpartition(".")[0]) in modules - {"molmo_assets"}:
            needs[module(("molmo_assets", *path.with_suffix("").parts))].add(needed)
    assert len(list(TopologicalSorter(needs).static_order())) > 200  # It raises CycleError.


def test_only_defs_imports_dagster():
    assert {path.parts[0] for path, name in imports() if name.startswith("dagster")} == {"defs"}


def test_only_molmobots_folder_and_the_sample_open_hdf5():
    assert {path.parts[:2] for path, name in imports() if "h5" in name and path.parts[0] != "demo"} == {
        ("sources", "molmobot")
    }


def test_formats_transforms_and_validation_know_no_source():
    neutral = ("core", "formats", "transforms", "validation")
    assert [path for path, name in imports() if path.parts[0] in neutral and ".sources." in name] == []


def test_a_source_is_named_only_by_its_own_commands_the_sample_and_upgrades():
    particular = tuple(f"molmo_assets.sources.{name}." for name in ("molmobot", "radym", "lerobot"))
    naming = {str(path) for path, name in imports() if name.startswith(particular)}
    inside = ("sources/molmobot/", "sources/radym/", "sources/lerobot/", "demo/", "pipeline/upgrading/")
    readers_of_radym_exports = ("loaders/radym/", "viewer/sample_reading.py")
    assert {path for path in naming if not path.startswith(inside + readers_of_radym_exports)} == {
        "__init__.py",
        "catalog/upgrading.py",
        "cli/folders.py",
        "cli/hub.py",
    }


def test_starting_the_command_imports_no_heavy_library():
    code = "import sys, molmo_assets.cli, molmo_assets.pipeline.inspecting.status; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"dagster", "numpy", "h5py", "av", "pyarrow", "torch", "pandas"}.isdisjoint(loaded)


def test_every_public_name_exists():
    assert all(callable(getattr(molmo_assets, name)) for name in molmo_assets.__all__)
