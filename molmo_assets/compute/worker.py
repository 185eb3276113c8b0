"""The program that each worker runs: take a task, send back what came of it."""

import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

CALL_OFF = signal.SIGUSR1


def perform(order: bytes) -> bytes:
    """From a pickled function and task, to the outcome that `result_of` reads."""
    try:
        function, task = pickle.loads(order)
        return pickle.dumps((True, function(task)))
    except Exception as error:
        trace = f"In a worker:\n{traceback.format_exc()}"
        error.add_note(trace)
        try:
            pickle.loads(outcome := pickle.dumps((False, error)))
        except Exception:
            # To die of an error that cannot be sent would look like a crash of the decoder.
            return pickle.dumps((False, RuntimeError(trace)))
        return outcome


def result_of(outcome: bytes) -> Any:
    succeeded, value = pickle.loads(outcome)
    if not succeeded:
        raise value
    return value


def serve(connection: Connection) -> None:
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                inbox.put(connection.recv_bytes())
        finally:
            os._exit(0)  # The parent is gone, even if by kill -9, so stop writing at once.

    signal.signal(CALL_OFF, signal.default_int_handler)
    threading.Thread(target=listen, daemon=True).start()
    try:
        while True:
            connection.send_bytes(perform(inbox.get()))
    except KeyboardInterrupt:
        os._exit(0)  # The task has unwound, and nothing else needs to.


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
