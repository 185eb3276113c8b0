"""The commands that prepare a folder for the MolmoBot trainer: validate, repair and stats."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from molmo_assets.cli.options import CamerasOption, DecoderOption, FolderArgument, JsonOption, WorkersOption, absolute
from molmo_assets.cli.output import counted, note, show, show_json, show_table, warn
from molmo_assets.core.errors import UsageError
from molmo_assets.core.keys import VideoCheck

if TYPE_CHECKING:
    from molmo_assets.sources.molmobot.trainer.validate import Validated

DryRun = Annotated[bool, typer.Option("--dry-run", help="Report, and write nothing.")]


def validate(
    folder: FolderArgument,
    num_workers: WorkersOption = None,
    no_overwrite: Annotated[bool, typer.Option("--no-overwrite", help="Keep existing masks and index.")] = False,
    dry_run: DryRun = False,
    index_only: Annotated[bool, typer.Option("--index-only", help="Only index the existing masks.")] = False,
    check_visibility: Annotated[
        list[str] | None,
        typer.Option(metavar="CAMERA OBJECT", help="The camera must see the object in frame 0. May be repeated."),
    ] = None,
    no_video: Annotated[bool, typer.Option("--no-video", help="Leave videos unchecked.")] = False,
    video_check: Annotated[
        VideoCheck,
        typer.Option(
            case_sensitive=False, help="Read only the index, also decode reference frames, or decode every frame."
        ),
    ] = "sampled",
    frames_to_check: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Also decode N spaced frames. [default: 3; structure: 0]")
    ] = None,
    min_steps: Annotated[int, typer.Option(metavar="N", help="Counting the dummy and the end step.")] = 3,
    decoder: DecoderOption = "auto",
    ignore_shipped_mask: Annotated[
        bool, typer.Option("--ignore-shipped-mask", help="Judge afresh what the release's own mask rejects.")
    ] = False,
    cameras: CamerasOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check every episode, and write valid_traj_mask and valid_trajectory_index.json."""
    from molmo_assets.cli.bars import Bars
    from molmo_assets.compute.local import LocalExecutor
    from molmo_assets.recipe.values import ANY_ROBOT
    from molmo_assets.sources.molmobot.trainer.validate import validate_folder
    from molmo_assets.validation.checks import Rules
    from molmo_assets.video.choice import choose_decoder

    words = check_visibility or []
    if len(words) % 2:
        raise UsageError("--check-visibility takes a camera and an object, as in: head_camera pickup_obj.")
    decodes = not (no_video or index_only) and (video_check != "structure" or frames_to_check)
    choice = choose_decoder(decoder)
    if decodes:
        note(choice.why)
    rules = Rules(
        min_steps=min_steps,
        visibility=tuple(zip(words[::2], words[1::2], strict=True)),
        cameras={ANY_ROBOT: tuple(cameras)} if cameras else None,
        video=None if no_video else video_check,
        frames_to_check=(0 if video_check == "structure" else 3) if frames_to_check is None else frames_to_check,
        decoder=choice.name,
        ignore_shipped_mask=ignore_shipped_mask,
    )
    with Bars() as bars, LocalExecutor(num_workers) as executor:
        report = validate_folder(
            absolute(folder), rules, executor, bars, overwrite=not no_overwrite, dry_run=dry_run, index_only=index_only
        )
    _show_validation(folder, report, as_json)
    _end(report.failures)


def repair(
    folder: FolderArgument,
    num_workers: WorkersOption = None,
    no_overwrite: Annotated[bool, typer.Option("--no-overwrite", help="Skip episodes that have any name.")] = False,
    dry_run: DryRun = False,
    cameras: CamerasOption = None,
    as_json: JsonOption = False,
) -> None:
    """Fill obs/sensor_data with the names of each episode's videos."""
    from molmo_assets.cli.bars import Bars
    from molmo_assets.compute.local import LocalExecutor
    from molmo_assets.sources.molmobot.trainer.repair_and_stats import repair_folder

    with Bars() as bars, LocalExecutor(num_workers) as executor:
        report = repair_folder(
            absolute(folder), cameras or None, executor, bars, overwrite=not no_overwrite, dry_run=dry_run
        )
    warn(report.notes)
    if as_json:
        counts = {"files": report.files, "repaired": report.episodes, "dry_run": dry_run}
        show_json(counts | {"warnings": report.notes, "failures": report.failures})
    else:
        verb = "Would repair" if dry_run else "Repaired"
        show(f"{verb} {counted(report.episodes, 'episode')} in {counted(report.files, 'h5 file')}.")
    _end(report.failures)


def stats(
    folder: FolderArgument,
    keys: Annotated[
        list[str] | None, typer.Option(metavar="KEY...", help="Datasets or groups. [default: actions obs/agent/qpos]")
    ] = None,
    keys_file: Annotated[Path | None, typer.Option(metavar="FILE", help="The keys, one on a line.")] = None,
    aggregate_only: Annotated[bool, typer.Option("--aggregate-only", help="Leave the h5 files alone.")] = False,
    num_workers: WorkersOption = None,
    dry_run: DryRun = False,
    as_json: JsonOption = False,
) -> None:
    """Write each indexed episode's stats into its h5 file, and aggregated_stats.json."""
    from molmo_assets.cli.bars import Bars
    from molmo_assets.compute.local import LocalExecutor
    from molmo_assets.sources.molmobot.layout import STATS_FILE
    from molmo_assets.sources.molmobot.trainer.repair_and_stats import stats_of_folder
    from molmo_assets.sources.molmobot.trainer.stats import DEFAULT_KEYS

    if keys and keys_file:
        raise UsageError("Give --keys or --keys-file, not both.")
    chosen = _read_keys(keys_file) if keys_file else keys or DEFAULT_KEYS
    with Bars() as bars, LocalExecutor(num_workers) as executor:
        report, aggregated = stats_of_folder(
            absolute(folder), chosen, executor, bars, write_h5=not (dry_run or aggregate_only), write_total=not dry_run
        )
    warn(report.notes)
    if as_json:
        counts = {"files": report.files, "episodes": report.episodes, "dry_run": dry_run}
        show_json(counts | {"stats": aggregated, "warnings": report.notes, "failures": report.failures})
    else:
        show_table(["key", "width", "rows"], ([key, len(s["mean"]), s["count"]] for key, s in aggregated.items()))
        ending = "nothing was written" if dry_run else f"wrote {folder / STATS_FILE}"
        show(f"Summed up {counted(report.episodes, 'episode')}; {ending}.")
    _end(report.failures)


def _read_keys(path: Path) -> list[str]:
    try:
        content = path.read_bytes()
        keys = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").split()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"{path} cannot be read ({error}). Give a text file with a key on each line.") from None
    if not keys:
        raise UsageError(f"{path} is empty. Put a key, such as obs/agent/qpos, on each line.")
    return keys


def _show_validation(folder: Path, report: "Validated", as_json: bool) -> None:
    tally, counts = report.tally, report.tally.counts()
    warnings = tally.warnings()
    if tally.lacking_video_names:
        lacking = counted(tally.lacking_video_names, "valid episode")
        warnings.append(f"{lacking} lack video names, which the trainer needs. Run `molmo-assets repair {folder}`.")
    if report.files_without_mask:
        warnings.append(f"{counted(report.files_without_mask, 'h5 file')} have no mask, so are not in the index.")
    if tally.reasons["video_missing"] and not counts["valid"]:
        warnings.append("If only some cameras were downloaded, name them with --cameras and validate again.")
    warn(warnings)
    if as_json:
        found = {"reasons": dict(tally.reasons.most_common()), "rejections": report.rejections}
        return show_json(counts | found | {"index": report.index, "warnings": warnings, "failures": report.failures})
    for each in report.rejections:
        holder = Path(each["file"]).parent.parent
        show(f"{each['reason']}: {f'{holder}/' if holder.name else ''}{each['detail']}")
    if tally.reasons:
        show_table(["reason", "episodes"], tally.reasons.most_common())
    show(
        f"{counts['valid']:,} valid and {counts['invalid']:,} invalid episodes in {counted(tally.files, 'h5 file')}, "
        f"of which {counts['unreadable_files']:,} cannot be read.",
        f"Wrote {report.index}." if report.index else "The index was not written.",
    )


def _end(failures: list[str]) -> None:
    for failure in failures:
        note(f"error: {failure}")
    if failures:
        raise typer.Exit(1)
