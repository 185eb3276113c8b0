"""The commands for one export, without a home: convert and verify."""

from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from molmo_assets.cli.options import CamerasOption, DecoderOption, FolderArgument, JsonOption, WorkersOption, absolute
from molmo_assets.cli.output import counted, show, show_json, warn
from molmo_assets.core.errors import UsageError
from molmo_assets.core.keys import VideoCheck

OutArgument = Annotated[Path, typer.Argument(metavar="OUT", help="The export's folder.")]


def convert(
    folder: FolderArgument,
    out: OutArgument,
    format: Annotated[str, typer.Option(metavar="F", help="cosmos, webdataset, radym, lerobot or a plug-in.")],
    source_format: Annotated[
        str, typer.Option(metavar="F", help="molmobot, radym, lerobot or a plug-in.")
    ] = "molmobot",
    name: Annotated[str | None, typer.Option(help="The data set's name.")] = None,
    cameras: CamerasOption = None,
    depth: Annotated[bool, typer.Option("--depth", help="Also export depth.")] = False,
    resize: Annotated[str | None, typer.Option(metavar="HxW", help="-1 for one side keeps the shape.")] = None,
    crop: Annotated[str | None, typer.Option(metavar="T,B,L,R", help="Pixels to cut, before the resize.")] = None,
    video: Annotated[
        str | None, typer.Option(metavar="copy|transcode", help="[default: copy; for lerobot, transcode]")
    ] = None,
    action: Annotated[str | None, typer.Option(metavar="KEY", help="[default: joint_pos]")] = None,
    state: Annotated[str | None, typer.Option(metavar="KIND", help="joints, end_effector or aligned.")] = None,
    frame_stride: Annotated[int | None, typer.Option(metavar="K", help="Keep every Kth frame.")] = None,
    samples_per_file: Annotated[int | None, typer.Option(metavar="N", help="[default: 100]")] = None,
    group_by: Annotated[list[str] | None, typer.Option(metavar="KEY...", help="robot, task, fps, cameras.")] = None,
    buffer: Annotated[str | None, typer.Option(metavar="S", help="webdataset: the windows, as in 40s20.")] = None,
    horizon: Annotated[int | None, typer.Option(metavar="N", help="webdataset: actions in a chunk.")] = None,
    lowdim: Annotated[bool, typer.Option("--lowdim", help="webdataset: plain arrays, no pickles.")] = False,
    quality: Annotated[int | None, typer.Option(metavar="Q", help="webdataset: of the JPEGs.")] = None,
    check_resolution: Annotated[str | None, typer.Option(metavar="HxW", help="webdataset: the size to demand.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="webdataset: for random windows.")] = None,
    latents: Annotated[bool, typer.Option("--latents", help="webdataset, radym: add latents.")] = False,
    latents_only: Annotated[bool, typer.Option("--latents-only", help="webdataset: and no pictures.")] = False,
    vae: Annotated[str | None, typer.Option(metavar="MODEL", help="A Wan VAE: hub name or folder.")] = None,
    text_encoder: Annotated[str | None, typer.Option(metavar="MODEL", help="A T5: hub name or folder.")] = None,
    layout: Annotated[str | None, typer.Option(metavar="shards|folder|action", help="cosmos.")] = None,
    version: Annotated[str | None, typer.Option(metavar="3.0|2.1", help="lerobot.")] = None,
    preset: Annotated[str | None, typer.Option(metavar="groot|openpi", help="lerobot.")] = None,
    features: Annotated[
        list[str] | None, typer.Option(metavar="KEY...", help="lerobot: intrinsics, poses, end_effector, phase.")
    ] = None,
    like: Annotated[
        Path | None, typer.Option(metavar="DIR", help="lerobot: a data set that this one is to merge with.")
    ] = None,
    map_file: Annotated[
        Path | None, typer.Option("--map", metavar="FILE", help="lerobot: YAML that says what fills its features.")
    ] = None,
    video_check: Annotated[
        VideoCheck | None,
        typer.Option(case_sensitive=False, help="[default: full, or structure for videos that `validate` has decoded]"),
    ] = None,
    decoder: DecoderOption = "auto",
    num_workers: WorkersOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write one export of a folder's valid episodes. The folder is not changed."""
    flags = dict(locals())

    from molmo_assets.cli.bars import Bars
    from molmo_assets.compute.local import LocalExecutor
    from molmo_assets.pipeline.convert import convert_folder
    from molmo_assets.recipe.reading import export_from_flags, read_map
    from molmo_assets.recipe.settings import Export

    keys = {key: value for key, value in flags.items() if key in Export.model_fields}
    if latents or latents_only or vae or text_encoder:
        keys["latents"] = {"vae": vae, "text_encoder": text_encoder, "only": latents_only}
    keys |= {"like": like and absolute(like), "map": map_file and read_map(map_file)}
    export = export_from_flags(keys)
    with Bars() as bars, LocalExecutor(num_workers) as executor:
        report = convert_folder(
            absolute(folder), absolute(out), export, video_check, executor, bars, decoder, source_format
        )
    warn([f"invalid ({each['reason']}): {each['detail']}" for each in report.rejections])
    warn(report.warnings)
    counts = report.counts
    if as_json:
        invalid = {"invalid": len(report.rejections), "rejections": report.rejections}
        return show_json(
            {"format": export.format, "folders": report.folders, "train_with": report.train_with}
            | counts
            | invalid
            | {"warnings": report.warnings}
        )
    show(
        f"Wrote {counted(counts['episodes'], 'episode')} as {counted(counts['samples'], 'sample')} "
        f"({decimal(counts['bytes'])}); left out {len(report.rejections):,} invalid and {counts['skipped']:,} unfit.",
        *map(str, report.folders),
        *(f"Train with: {command}" for command in report.train_with),
    )


def verify(out: OutArgument, num_workers: WorkersOption = None, as_json: JsonOption = False) -> None:
    """Check an export's checksums, and read it as its trainer would."""
    from molmo_assets.cli.bars import Bars
    from molmo_assets.compute.local import LocalExecutor
    from molmo_assets.pipeline.exporting.verify import verify_all

    if out.parts and out.parts[0].endswith(":"):
        raise UsageError("verify reads folders, not URLs. Verify the export in the home, or a copy of it on a disk.")
    with Bars() as bars, LocalExecutor(num_workers) as executor:
        folders, report = verify_all(absolute(out), executor, bars)
    warn(report.warnings)
    if as_json:
        findings = {name: value for name, value in vars(report).items() if name != "strays"}
        show_json({"ok": not report.problems, "folders": folders, **findings})
    else:
        show(*report.sentences())
        ending = (
            f"{counted(len(report.problems), 'problem')}. Run its recipe or `convert` again, which rebuilds the files"
            if report.problems
            else "all is well"
        )
        show(f"Checked {counted(report.files, 'file')} of {counted(report.episodes, 'episode')}: {ending}.")
    if report.problems:
        raise typer.Exit(1)
