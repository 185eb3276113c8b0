"""Functions for workers to run."""

import os
import re
import resource
import signal
import threading
import time
from pathlib import Path

from molmo_assets.core.errors import BadEpisode, Reason
from molmo_assets.io.files import replacing


def act(order):
    if isinstance(order, Path):
        if order.exists():
            return "survived"
        order.touch()
        order = "kill"
    if order in ("crash", "kill"):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), signal.SIGSEGV if order == "crash" else signal.SIGKILL)
    if order == "hang":
        time.sleep(600)
    if order == "raise":
        raise BadEpisode(Reason.TOO_SHORT, "it is short.")
    return os.getpid() if order == "pid" else order


def judge_but_crash_or_hang(source, task, **_):
    """Stands for a decoder that crashes on every traj_0 and hangs on every traj_1."""
    verdict = task[1]
    return act({0: "crash", 1: "hang"}.get(verdict.key.traj, verdict))


def write_slowly(target):
    """Given a folder, it fails once another worker is writing."""
    if target.is_dir():
        while not any(target.iterdir()):
            time.sleep(0.01)
        act("raise")
    with replacing(target) as partial:
        partial.write_text("half")
        act("hang")


def be_killed(*_, **__):
    act("kill")


def span_of_nap(seconds):
    began = time.monotonic()
    time.sleep(seconds)
    return began, time.monotonic()


def note_pid_and_spin(folder):
    """Stands for a library that hangs without letting Python's other threads run."""
    if folder is not None:
        Path(folder, str(os.getpid())).touch()
        re.match(r"(a+)+$", "a" * 50 + "b")


def note_pid_and_sleep(folder):
    if folder is not None:
        Path(folder, str(os.getpid())).touch()
        time.sleep(600)


def raise_what_cannot_be_pickled(_):
    raise ValueError("it holds a lock", threading.Lock())


def kill_the_watcher(flag):
    """Kills the Ray worker above this process: the first time for a path, and each time for None."""
    if flag and flag.exists():
        return "survived"
    if flag:
        flag.touch()
    os.kill(os.getppid(), 9)
    time.sleep(600)


def visible_gpus(_):
    return os.environ.get("CUDA_VISIBLE_DEVICES"), os.getpid()


def threads_added_by_decoding(video):
    before = len(list(Path("/proc/self/task").iterdir()))
    import numpy as np

    from molmo_assets.video.decoders import load_decoder
    from molmo_assets.video.types import Clip

    np.ones((300, 300)) @ np.ones((300, 300))
    return max(len(list(Path("/proc/self/task").iterdir())) for _ in load_decoder("pyav").frames(Clip(video))) - before
