"""Installs ./slim into environments like the trainers', where its loaders must give the same samples as here."""

import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tomllib
from installs import OFFLINE, ROOT, Failure, find_python, install, run

from molmo_assets.compute.local import LocalExecutor
from molmo_assets.core.progress import Progress
from molmo_assets.demo.hub import LoopbackHub
from molmo_assets.demo.packing import pack_repo
from molmo_assets.demo.sample import FRANKA, SAMPLE, write_houses
from molmo_assets.sources.molmobot.layout import RELEASE

DEPENDENCIES = tomllib.loads((ROOT / "slim/pyproject.toml").read_text())["project"]["dependencies"]
ENVIRONMENTS = {
    "3.10": [each.replace(">=", "==") for each in DEPENDENCIES],
    # Here pip takes the newest of all else, and one that wants numpy 2 would replace the trainer's.
    "3.12": ["av==16.1.0", "numpy==1.26.4"],
    "3.13": ["av>=19", "numpy>=2"],
}
EXTRAS = {"3.12": "[numpy1]"}
RECIPE = {
    "name": "slim",
    "source": {"folder": "houses", "configs": [FRANKA], "parts": [1]},
    "cameras": ["wrist_camera_zed_mini", "randomized_zed2_analogue_1"],
    "exports": [
        "cosmos",
        "lerobot",
        {"format": "webdataset", "buffer": "20"},
        {"format": "radym", "cameras": "wrist_camera_zed_mini", "depth": True},
    ],
}


def write_data(work: Path) -> None:
    with LocalExecutor() as executor:
        write_houses(work / "houses", [batch.scaled(0.2) for batch in SAMPLE if batch.part == 1], executor, Progress())
    pack_repo(work / "houses", work / "repo")
    (work / "slim.yaml").write_text(json.dumps(RECIPE))
    run(sys.executable, "-m", "molmo_assets", "run", "slim.yaml", "--home", "home", cwd=work, **OFFLINE)


def installed(version: str, work: Path) -> Path:
    (folder := work / version).mkdir()
    python = install(find_python([version], folder), ENVIRONMENTS[version], folder) / "python"

    def packages() -> set[str]:
        return set(run(python, "-m", "pip", "list", "--format", "freeze", cwd=folder).stdout.lower().split())

    before = packages()
    run(python, "-m", "pip", "install", "--quiet", "--no-compile", f"{ROOT}/slim{EXTRAS.get(version, '')}", cwd=folder)
    if wrong := (before - (after := packages())) | {each for each in after if each.startswith(("dagster", "torch"))}:
        raise Failure(f"On Python {version}, it replaced or brought {', '.join(sorted(wrong))}.")
    print(
        f"Python {version}:",
        *sorted(each for each in after if each.startswith(("av=", "numpy=", "pyarrow="))),
        flush=True,
    )
    return python


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="molmo-assets-slim-") as temporary, ThreadPoolExecutor(2) as pool:
        work = Path(temporary)
        pythons = {version: pool.submit(installed, version, work) for version in ENVIRONMENTS}
        write_data(work)
        with LoopbackHub(RELEASE, work / "repo") as hub:

            def read(python: Path | str) -> dict[str, list[object]]:
                script, settings = (
                    Path(__file__).with_name("slim_reading.py").absolute(),
                    OFFLINE | {"HF_ENDPOINT": hub.endpoint},
                )
                return json.loads(run(python, script, work, tempfile.mkdtemp(dir=work), cwd=work, **settings).stdout)

            wanted = read(sys.executable)
            if empty := [name for name, facts in wanted.items() if not facts[0]]:
                raise Failure(f"These gave no samples: {', '.join(empty)}.")
            for version, found in zip(
                pythons, pool.map(read, [each.result() for each in pythons.values()]), strict=True
            ):
                if found != wanted:
                    raise Failure(f"On Python {version}: {found}\nBut here: {wanted}")
    print(f"The same samples everywhere, from: {', '.join(wanted)}")


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"slim: {failure}")
