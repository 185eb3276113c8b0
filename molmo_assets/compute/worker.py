"""The program that each local worker runs: take a task, send back what came of it."""

import os
import queue
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from pickle import loads


def serve(connection: Connection) -> None:
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                inbox.put(connection.recv_bytes())
        finally:
            os._exit(0)  # The parent is gone, even if by kill -9, so stop writing at once.

    threading.Thread(target=listen, daemon=True).start()
    while True:
        message = inbox.get()
        try:
            function, task = loads(message)
            connection.send((True, function(task)))
        except Exception as error:
            error.add_note(f"In a worker:\n{traceback.format_exc()}")
            connection.send((False, error))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
