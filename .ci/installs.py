"""Installs the wheel as a user would, away from the checkout and from constraints.txt, and runs the demo with it.

`newest` takes the newest supported Python that is to be had, with the newest dependencies. `oldest` takes the oldest
Python, with each direct dependency at its lower bound.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import tomllib

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
STEP_LIMIT_S = 600
# These would let the checkout, or the caller's pins, home or token, into the install.
HIDDEN = re.compile(r"PYTHON(PATH|HOME|DONTWRITEBYTECODE)|(PIP|UV)_CONSTRAINT|MOLMO_ASSETS_.*|DAGSTER_.*|H.*_TOKEN")
OFFLINE = {
    "HF_ENDPOINT": "http://127.0.0.1:9",  # A closed port.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_TOKEN_PATH": os.devnull,
    "DAGSTER_DISABLE_TELEMETRY": "1",
    "NO_PROXY": "127.0.0.1,localhost",
}
DESCRIBE = """
import importlib.metadata as m, platform
versions = [f"{name} {m.version(name)}" for name in ("av", "dagster", "numpy", "typer")]
print(f"Python {platform.python_version()}", *versions, sep=", ")
"""


class Failure(Exception):
    pass


def run(*command: str | Path, cwd: Path, **settings: str) -> subprocess.CompletedProcess[str]:
    env = {name: value for name, value in os.environ.items() if not HIDDEN.fullmatch(name)} | settings
    try:
        done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=STEP_LIMIT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Failure(str(error)) from None
    if done.returncode:
        raise Failure(f"{' '.join(map(str, command))} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")
    return done


def supported_pythons() -> list[str]:
    """Oldest first."""
    if not (bounds := re.fullmatch(r">=3\.(\d+),<3\.(\d+)", PROJECT["requires-python"])):
        raise Failure("Write requires-python as '>=3.A,<3.B'.")
    return [f"3.{minor}" for minor in range(int(bounds[1]), int(bounds[2]))]


def lower_bounds() -> list[str]:
    if unbounded := [each for each in PROJECT["dependencies"] if ">=" not in each.partition(";")[0]]:
        raise Failure(f"These need a lower bound: {', '.join(unbounded)}")
    # Exact pins, because a resolver's "lowest" moves quietly past a bound that cannot be installed.
    return [each.replace(">=", "==", 1) for each in PROJECT["dependencies"]]


def candidates(version: str, folder: Path) -> Iterator[Path]:
    yield Path(sys.executable)
    if on_path := shutil.which(f"python{version}"):
        yield Path(on_path)
    yield from Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")).glob(f"versions/{version}.*/bin/python")
    if shutil.which("micromamba"):
        create = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        try:
            run(*create, "--prefix", folder / version, f"python={version}", cwd=folder)
        except Failure as failure:
            print(f"warning: {failure}", file=sys.stderr)
        else:
            yield folder / version / "bin/python"


def find_python(versions: Sequence[str], folder: Path) -> Path:
    for version in versions:
        for python in candidates(version, folder):
            try:  # A pyenv shim may lead nowhere, and Debian's Python may lack ensurepip.
                found = run(python, "-c", "import ensurepip, sys; print(sys.version)", cwd=folder).stdout
            except Failure:
                continue
            if found.startswith(f"{version}."):
                return python
        print(f"warning: Python {version} is not tested: PATH, pyenv and micromamba gave none.", file=sys.stderr)
    raise Failure(f"Install Python {versions[0]}, or micromamba.")


def install(python: Path, requirements: Sequence[str | Path], folder: Path) -> Path:
    """Returns the new environment's bin folder. Wheels only, because users may have no compiler."""
    run(python, "-m", "venv", "venv", cwd=folder)
    programs = folder / "venv/bin"
    arguments = ["install", "--quiet", "--only-binary", ":all:", *requirements]
    try:
        run(sys.executable, "-m", "uv", "pip", *arguments, "--python", programs / "python", cwd=folder)
    except Failure:  # uv is much quicker, but may be missing, and ignores pip's settings.
        print("uv did not install it, so pip takes over.")
        run(programs / "python", "-m", "pip", *arguments, "--no-compile", cwd=folder)
    return programs


def ask(programs: Path, *arguments: str, cwd: Path) -> Any:
    done = run(programs / "molmo-assets", *arguments, "--json", cwd=cwd, **OFFLINE)
    if re.search(r"\w+Warning: |^Traceback ", done.stderr, re.MULTILINE):
        raise Failure(f"{arguments[0]} shows users a Python warning or a traceback:\n{done.stderr}")
    return json.loads(done.stdout)


def check(programs: Path, folder: Path) -> str:
    demo = ask(programs, "demo", "--no-ui", cwd=folder)
    exported = {each["name"]: each["episodes"] for each in demo["exports"] if each["complete"]}
    expected = dict.fromkeys(("cosmos", "webdataset", "radym", "lerobot"), 10)
    # Exact counts, because a library that fails on some videos would only make more episodes invalid.
    if (demo["state"], demo["valid"], demo["invalid"], exported) != ("up to date", 10, 4, expected):
        raise Failure(f"The demo should export 10 of its 14 episodes to each format:\n{json.dumps(demo, indent=2)}")
    doctor = ask(programs, "doctor", cwd=folder)
    if not doctor["ok"]:
        raise Failure(f"The doctor finds fault:\n{json.dumps(doctor, indent=2)}")
    return f"the demo is up to date, with 10 episodes in each of {', '.join(exported)}; the doctor finds no fault"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("end", choices=["newest", "oldest"])
    end = parser.parse_args().end
    with tempfile.TemporaryDirectory(prefix="molmo-assets-install-") as temporary:
        folder = Path(temporary)
        try:
            versions = supported_pythons()
            versions, pins = (versions[:1], lower_bounds()) if end == "oldest" else (versions[:0:-1], [])
            python = find_python(versions, folder)
            run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT, cwd=folder)
            programs = install(python, [*folder.glob("*.whl"), *pins], folder)
            print(f"{end}: {run(programs / 'python', '-c', DESCRIBE, cwd=folder).stdout.strip()}", flush=True)
            print(f"{end}: {check(programs, folder)}")
        except Failure as failure:
            sys.exit(f"{end}: {failure}")


if __name__ == "__main__":
    main()
