"""The files that publishing itself writes into a split, as against those of shards."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from molmo_assets.core.digests import Checksum, checksum_of, fingerprint
from molmo_assets.engine.job import Job
from molmo_assets.engine.receipts import Outcome, Step, by_size_and_time
from molmo_assets.formats.base import Finished
from molmo_assets.formats.registry import format_version
from molmo_assets.io.checksums import damage_in
from molmo_assets.io.export_file import Files
from molmo_assets.recipe.settings import Export


class FanInFiles:
    """LeRobot has some for each pack, or each episode. Those come in batches, and only a batch's receipt lists them."""

    def __init__(self, job: Job, export: Export, split: str) -> None:
        self._folder, self._home = job.paths.export_folder(export, split), job.home.root
        self._receipts, self._layout = job.state / "batches" / export.name / split, format_version(export.format)
        self.loose: Files = {}
        """Those of no batch."""
        self.batches: dict[Step, str] = {}
        """Each with a stamp that changes with any of its files. Moving a batch's links leaves it as it is."""

    def note(self, name: str, checksum: Checksum | None = None) -> None:
        self.loose[name] = checksum or checksum_of(self._folder / name)

    def keep_batch(self, name: str, inputs: object, write: Callable[[], Finished]) -> dict[str, Any]:
        """See `Group.keep_batch`."""

        def work() -> Outcome:
            finished = write()
            files = {path: checksum or checksum_of(self._folder / path) for path, checksum in finished.files.items()}
            stamps = by_size_and_time(*map(self._folder.joinpath, files))
            content = fingerprint(list(files.values()), list(map(tuple, stamps.values())))
            return Outcome({}, stamps, {"files": files, "content": content, "facts": finished.facts})

        wanted = fingerprint(self._layout, str(self._folder), inputs)
        notes = (step := Step(wanted, f"{self._receipts}/{fingerprint(name)}", self._home)).bring_up_to_date(work).notes
        self.batches[step] = notes["content"]
        return dict(notes["facts"])

    def drop_other_receipts(self) -> None:
        kept = {Path(step.stem).name for step in self.batches}
        for path in self._receipts.glob("*"):
            if path.name.partition(".")[0] not in kept:
                path.unlink(missing_ok=True)

    def pieces(self) -> Iterator[Files]:
        yield from map(_files_of, self.batches)
        yield self.loose

    def stamped(self) -> Iterator[tuple[str | None, Callable[[], Files]]]:
        """Each piece's stamp, and what reads it."""
        yield from ((stamp, partial(_files_of, step)) for step, stamp in self.batches.items())
        for name, checksum in self.loose.items():
            yield _file_stamp(self._folder / name, checksum), {name: checksum}.copy


def _files_of(batch: Step) -> Files:
    if (receipt := batch.receipt()) is None:
        raise damage_in(batch.file("receipt.json"))
    return dict(receipt.notes["files"])


def _file_stamp(path: Path, checksum: Checksum) -> str | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return fingerprint(path.name, checksum, found.st_size, found.st_mtime_ns)
