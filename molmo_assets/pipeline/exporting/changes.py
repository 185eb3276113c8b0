"""The verification that ends publishing. It reads only what has not passed before."""

from collections.abc import Iterator

from molmo_assets.compute.executor import Executor
from molmo_assets.core.digests import fingerprint
from molmo_assets.core.names import NameSet
from molmo_assets.core.progress import Progress
from molmo_assets.io.checksums import mark_as_suspect
from molmo_assets.io.documents import read_document, write_document
from molmo_assets.io.export_file import Files
from molmo_assets.pipeline.exporting.mirror import is_metadata
from molmo_assets.pipeline.exporting.owned_files import is_private
from molmo_assets.pipeline.exporting.publication import Publication
from molmo_assets.pipeline.exporting.results import results_of
from molmo_assets.pipeline.exporting.verify import Changes, Verification, verify_export
from molmo_assets.pipeline.planning import ShardPlan


def verify_changes(publication: Publication, report: Verification, executor: Executor, progress: Progress) -> None:
    """Shards are remembered whole, since their receipts watch their files; the fan-in's, as it stamps them."""
    export, split, folder = publication.export, publication.split, publication.folder
    memory = publication.job.state / "verified" / export.name / f"{split}.json"
    passed = set((read_document(memory) or {}).get("passed", ()))
    of_shards = [_shard_stamp(each, export.shards_asset) for each in publication.ready]
    shards = [each for each, stamp in zip(publication.ready, of_shards, strict=True) if stamp not in passed]
    of_fan_in = [stamp for stamp, _ in publication.written.stamped()]

    def written(*, has_passed: bool) -> Iterator[Files]:
        return (read() for stamp, read in publication.written.stamped() if (stamp in passed) == has_passed)

    def files() -> Iterator[Files]:
        for result in results_of(export, split, shards):
            # A tar's checksum is of the bytes as they were written. The format's checks still walk it.
            yield {
                name: each for name, each in result["files"].items() if not (name.endswith(".tar") or is_private(name))
            }
        yield from written(has_passed=False)

    changes = Changes(
        files(),
        sum(each["bytes"] for piece in files() for each in piece.values()),
        NameSet(result["episodes"] for result in results_of(export, split, shards)),
        NameSet((f"{folder}/{name}" for name in piece) for piece in written(has_passed=True)),
    )
    problems_before = len(report.problems)
    verify_export(folder, report, executor, progress, changes)
    if len(report.problems) == problems_before:
        write_document(memory, {"passed": [*of_shards, *of_fan_in]})
    elif any(each["file"] == str(folder) for each in report.problems):
        # The metadata tripped its reader, and no file is named. So the next run writes all of it again.
        for name in (name for piece in written(has_passed=True) for name in piece if is_metadata(name)):
            mark_as_suspect(folder / name)


def _shard_stamp(shard: ShardPlan, stage: str) -> str:
    """A verification that fails touches the files that it doubts, which makes their shard due again."""
    return fingerprint(shard.done[stage].result, shard.steps[stage].touched_files())
