"""Makes one h5 file ready for the MolmoBot trainer: its mask, its video names and its stats."""

from contextlib import suppress
from pathlib import Path

from molmo_assets.core.errors import BadEpisode, explaining_os_errors
from molmo_assets.core.stats import Summaries
from molmo_assets.io.files import link
from molmo_assets.recipe.values import cameras_for
from molmo_assets.sources.molmobot.layout import batch_file
from molmo_assets.sources.molmobot.trainer.editing import editing
from molmo_assets.sources.molmobot.trainer.stats import DEFAULT_KEYS, trajectory_stats
from molmo_assets.sources.molmobot.vectors import episode_of
from molmo_assets.sources.trainers import Preparation, Prepared


def prepare_for_trainer(task: Preparation) -> Prepared:
    in_place = task.target == task.file.path
    lengths, stats, videos = {}, {}, []
    with editing(batch_file(task.file), None if in_place else task.target) as editor:
        editor.set_mask(task.mask, task.rules.decoded_cameras)
        for traj, is_valid in enumerate(task.mask):
            if not is_valid:
                with suppress(BadEpisode):
                    editor.fill_video_names(traj, cameras_for(task.rules.cameras, editor.batch.trajectory(traj).robot))
                continue
            trajectory = editor.batch.trajectory(traj)
            cameras = cameras_for(task.rules.cameras, trajectory.robot)
            editor.fill_video_names(traj, cameras)
            lengths[f"traj_{traj}"] = trajectory.steps
            stats[traj] = trajectory_stats(trajectory, DEFAULT_KEYS)
            if not in_place and cameras is not None:
                editor.drop_video_names(traj, keep=cameras)
            if not in_place:
                for camera in episode_of(trajectory.log()).choose_cameras(cameras):
                    # A valid episode may lack a depth video that it names.
                    videos += [camera.video, *filter(Path.is_file, camera.videos[1:])]
        editor.set_stats(stats)
    total = Summaries()
    for each in stats.values():
        each.add_to(total)
    links = [task.target.with_name(video.name) for video in videos]
    with explaining_os_errors(task.target.parent):
        for video, target in zip(videos, links, strict=True):
            link(video, target, or_else="symlink")
    return Prepared(lengths, total, links)
