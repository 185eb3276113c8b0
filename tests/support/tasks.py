"""Functions for workers to run."""

import os
import resource
import signal
import time
from pathlib import Path

from molmo_assets.errors import BadEpisode, Reason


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


def judge_but_crash_or_hang(task, **_):
    """Stands for a decoder that crashes on every traj_0 and hangs on every traj_1."""
    verdict = task[1]
    return act({0: "crash", 1: "hang"}.get(verdict.key.traj, verdict))


def be_killed(_, **__):
    act("kill")
