"""After any sequence of edits and accidents, an export is a fresh home's, or its run has failed and said why."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from molmo_assets import MolmoAssetsError
from molmo_assets.compute.local import LocalExecutor
from tests.stress.test_recovery import alter, cut, delete
from tests.support.commands import Project, cli
from tests.support.disk import decay
from tests.support.interrupts import interrupted_in_publishing
from tests.support.stress import SEED, scaled
from tests.support.village import QUICK, as_a_trainer_sees

FORMATS = ("radym", "lerobot", "webdataset", "cosmos")
STRAYS = {
    "radym": "views/0/rgb/stray.mp4",
    "lerobot": "data/chunk-000/stray.parquet",
    "webdataset": "stray.tar",
    "cosmos": "stray/wdinfo.json",
}
CHOICES = {
    "max_shards": (None, 1, 2),
    "splits": (["train"], ["train", "val"]),
    "select": ({}, {"where": "success"}, {"episodes": 3}),
    "frame_stride": (1, 2),
    "samples_per_file": (100, 4),
    "keep_raw": (True, False),
}


@pytest.fixture(scope="module")
def second_executor():
    with LocalExecutor(1) as executor:
        yield executor


class Model:
    def __init__(self, project, hub, publish, executors, number):
        self.project, self.hub, self.publish, (self.executor, self.second_executor) = project, hub, publish, executors
        self.chance, self.format = random.Random(f"{SEED} {number}"), FORMATS[number % len(FORMATS)]
        self.settings = {key: self.chance.choice(values) for key, values in CHOICES.items()}
        self.mirror = project.folder / "mirror" if self.chance.random() < 0.3 else None
        self.export, self.story, self.fresh_exports = project.home / "exports/mugs/x", [], {}
        self.change_upstream()

    def keys(self, to=None):
        own = self.settings
        export = {"name": "x", "format": self.format, "to": to and str(to)}
        export |= {key: own[key] for key in ("frame_stride", "samples_per_file")}
        source = {key: own[key] for key in ("max_shards", "splits")}
        return QUICK | {"source": source, "select": own["select"], "keep_raw": own["keep_raw"], "exports": [export]}

    def run(self):
        self.project.bare(self.executor, **self.keys(self.mirror))

    def fresh(self):
        if (key := repr((self.settings, self.commit))) not in self.fresh_exports:
            (folder := self.project.folder / f"fresh{len(self.fresh_exports)}").mkdir()
            Project(folder).bare(self.executor, **self.keys())
            self.fresh_exports[key] = as_a_trainer_sees(folder / "home/exports/mugs/x")
        return self.fresh_exports[key]

    def listed(self):
        return {name: ids for name, ids in as_a_trainer_sees(self.export).items() if name.endswith("episodes.parquet")}

    def require_a_fresh_export(self):
        assert self.project.status()["state"] == "up to date", self.story
        assert as_a_trainer_sees(self.export) == self.fresh(), str(self.story)
        assert not self.mirror or as_a_trainer_sees(self.mirror) == self.fresh(), self.story

    def require_an_honest_status(self):
        """`status` knows the last snapshot, and not the hub."""
        status = self.project.status()
        if status["exports" if status["shards"] else "shards"] and status["commit"] == self.commit:
            assert not status["exports"][0]["up_to_date"] or as_a_trainer_sees(self.export) == self.fresh(), self.story

    def edit(self):
        for key in self.chance.sample(sorted(CHOICES), 2):
            self.settings[key] = self.chance.choice(CHOICES[key])
        self.project.recipe(**self.keys(self.mirror))
        return dict(self.settings)

    def change_upstream(self):
        houses = self.chance.sample(range(5), self.chance.randint(2, 4))
        shards = [houses[:2], *([each] for each in houses[2:])]
        self.commit = self.publish(train=shards, val=[[self.chance.choice([6, 7])]])
        return shards

    def damage(self):
        folder = self.project.home / self.chance.choice(["exports", "exports", "raw", "state"])
        if files := sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size):
            (harm := self.chance.choice([delete, cut, alter]))(path := self.chance.choice(files), self.chance)
            return harm.__name__, path

    def decay_and_verify(self):
        files = (path for path in self.export.rglob("*") if path.suffix in (".mp4", ".tar") and "/." not in str(path))
        if self.project.status()["state"] == "up to date":
            decay(path := self.chance.choice(sorted(files)))
            assert path.name in cli("verify", self.export, "--num-workers", 1, status=1).out
            assert self.project.status()["state"] != "up to date"
            return path

    def add_a_stray(self):
        (path := self.export / "train" / STRAYS[self.format]).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"{}")
        assert self.project.status()["state"] != "up to date"
        self.run()

    def lose_state(self):
        if (state := self.project.home / "state").exists():
            shutil.rmtree(state)

    def interrupt(self):
        self.edit()
        with interrupted_in_publishing(self.chance.randrange(self.chance.choice([12, 60]))) as struck:
            self.run()
        return self.settings.copy(), struck

    def fail_a_shard(self):
        self.run()
        before = self.listed()
        self.change_upstream()
        self.hub.fail((418, {}), where="train_shards/00000.tar", times=999)
        try:
            self.run()
        except MolmoAssetsError as error:
            assert "418" in str(error)
            with suppress(MolmoAssetsError):  # Only a selection's error is raised.
                self.project.bare(self.executor, goes_on=True, **self.keys(self.mirror))
            assert set(before["train/episodes.parquet"]) <= set(self.listed()["train/episodes.parquet"]), self.story
            assert self.project.status()["state"] == "failed"
        self.hub.faults.clear()

    def run_beside_another(self):
        self.edit()
        other = QUICK | {"exports": [], "keep_raw": self.chance.random() < 0.5}
        with ThreadPoolExecutor() as pool:
            running = pool.submit(self.project.bare, self.second_executor, "other", **other)
            self.run()
            running.result()
        return self.settings.copy(), other["keep_raw"]


EVENTS = (
    *("edit", "change_upstream", "damage", "interrupt") * 2,
    *("decay_and_verify", "add_a_stray", "lose_state", "fail_a_shard", "run_beside_another"),
)


@pytest.mark.parametrize("number", range(scaled(4, 200)))
def test_a_sequence_of_edits_and_accidents(project, town, village, executor, second_executor, number):
    model = Model(project, town, village, (executor, second_executor), number)
    model.story.append(dict(model.settings))
    model.run()
    for _ in range(2):
        for event in model.chance.choices(EVENTS, k=3):
            model.story.append(event)
            model.story.append(getattr(model, event)())
            model.require_an_honest_status()
        model.run()
        model.require_a_fresh_export()


@pytest.mark.parametrize("format", scaled(["radym"], FORMATS))
def test_an_interrupt_at_every_step_of_publishing(project, village, executor, format):
    def run(project, **source):
        project.bare(executor, source=source, exports=[{"name": "x", "format": format}], **QUICK)

    village(train=[[0], [1]], val=[[6]])
    (fresh := Project(project.folder / "fresh")).folder.mkdir()
    run(fresh, max_shards=1)
    run(project, splits=["train", "val"])
    before = shutil.copytree(project.home, project.folder / "before")
    for at in range(0, 1000, scaled(9, 1)):
        with interrupted_in_publishing(at) as struck:
            run(project, max_shards=1)
        if struck and project.status()["state"] != "up to date":
            run(project, max_shards=1)
        assert as_a_trainer_sees(project.export("x").parent) == as_a_trainer_sees(fresh.export("x").parent), struck
        if not struck:
            break
        shutil.rmtree(project.home)
        shutil.copytree(before, project.home)
    assert 10 < at < 990


@pytest.mark.parametrize("keys", scaled([{}], [{}, {"version": "2.1"}]))
def test_an_interrupted_addition_that_is_taken_back_leaves_nothing(project, village, executor, keys):
    def run(project, max_shards):
        project.bare(executor, source={"max_shards": max_shards}, exports=[{"format": "lerobot"} | keys], **QUICK)

    village(train=[[0], [1]])
    run(project, 1)
    wanted = as_a_trainer_sees(project.export("lerobot").parent)
    for at in range(0, 1000, scaled(6, 1)):
        with interrupted_in_publishing(at) as struck:
            run(project, 2)
        run(project, 1)
        assert as_a_trainer_sees(project.export("lerobot").parent) == wanted, struck
        if not struck:
            break
    assert 10 < at < 990
