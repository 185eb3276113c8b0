"""Ends a run at a chosen change to the disk, as a kill would."""

import os
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

from molmo_assets.pipeline.exporting import publish

NO_PROCESS = 999_999_999


@contextmanager
def interrupted_in_publishing(at):
    """At the `at`th rename or removal after publishing has begun. Yields a list that says whether it struck."""
    struck, count, begun = [], [0], []

    def counting(change):
        def counted(*arguments, **options):
            if begun and not struck and threading.current_thread() is threading.main_thread():
                count[0] += 1
                if count[0] > at:
                    struck.append(arguments[0])
                    raise KeyboardInterrupt
            return change(*arguments, **options)

        return counted

    def publishing(*arguments, publishes=publish._publish):
        begun.append(True)
        return publishes(*arguments)

    with ExitStack() as stack, suppress(KeyboardInterrupt):
        stack.enter_context(mock.patch.object(publish, "_publish", publishing))
        for name in ("replace", "rename", "unlink", "rmdir"):
            stack.enter_context(mock.patch.object(os, name, counting(getattr(os, name))))
        yield struck
    # A killed writer's process is gone, which is how the next run knows to remove its temporary file.
    for partial in (Path(path) for path in struck if str(path).endswith(".partial") and os.path.lexists(path)):
        partial.rename(partial.with_name(partial.name.replace(f".{os.getpid()}-", f".{NO_PROCESS}-")))
