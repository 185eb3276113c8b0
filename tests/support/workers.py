"""More functions for workers to run, and ways to watch the processes that run them."""

import os
import re
import subprocess
import threading
import time
from pathlib import Path


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def eventually(condition, patience_s=120):
    deadline = time.monotonic() + patience_s
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02 + (time.monotonic() - deadline + patience_s) / 20)
    return value


def span_of_nap(seconds):
    began = time.monotonic()
    time.sleep(seconds)
    return began, time.monotonic()


def most_at_once(spans):
    return max(sum(began <= moment < ended for began, ended in spans) for moment, _ in spans)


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

    from molmo_assets.video.decoder import Clip, load_decoder

    np.ones((300, 300)) @ np.ones((300, 300))
    return max(len(list(Path("/proc/self/task").iterdir())) for _ in load_decoder("pyav").frames(Clip(video))) - before
