"""The manual's commands print what it shows."""

import doctest
import re
import shlex
import subprocess
import sys

import pytest

from tests.support.commands import cli
from tests.support.manual import ROOT, blocks

pytest.importorskip("torch")


def follow(page):
    examples = [each for block in blocks(page, "console") for each in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]]
    for example in examples:
        command, _, shown = example.partition("\n")
        program, *arguments = shlex.split(command)
        printed = python(*arguments) if program == "python" else cli(*arguments).out
        assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), f"{command}\n{printed}"
    return len(examples)


def python(*arguments):
    return subprocess.check_output([sys.executable, *arguments], text=True)


def test_the_tutorial_and_what_builds_on_its_demo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "picks.yaml").write_text(blocks("docs/tutorial.md", "yaml")[0])
    (tmp_path / "train.py").write_text(blocks("docs/tutorial.md", "python")[0])
    assert (follow("docs/tutorial.md"), follow("docs/validation.md")) == (6, 1)

    printed = python(ROOT / "examples/train_policy.py", "sample/exports/demo/webdataset/train/franka-pick_and_place")
    losses = list(map(float, re.findall(r"loss (\S+)", printed)))
    assert len(losses) == 12 and losses[-1] < losses[0] / 2, losses
