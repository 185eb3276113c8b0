"""The loopback hub, with faults on order."""

import random
import time
from dataclasses import dataclass

from molmo_assets.demo.hub import Handler, LoopbackHub
from molmo_assets.demo.packing import pack_repo
from molmo_assets.io.hub.client import Hub
from molmo_assets.io.hub.retries import RetryPolicy

REPO = "allenai/molmobot-data"
QUICK = RetryPolicy(first_wait_s=0.001, stall_s=0.4)


@dataclass
class Request:
    method: str
    path: str
    headers: dict

    @property
    def is_for_shard_bytes(self):
        return self.path.startswith("/storage/") and ".tar?" in self.path


class FaultyHandler(Handler):
    limit = None

    def do_GET(self):
        hub = self.server.hub
        hub.requests.append(Request(self.command, self.path, dict(self.headers)))
        self.fault = hub.take_fault(self.path)
        if isinstance(self.fault, tuple):
            return self.answer(*self.fault)
        if self.fault == "expire":
            hub.link_generation += 1
        if self.fault == "ignore_range":
            del self.headers["Range"]
        super().do_GET()

    def send_range(self, file, start, end, status, headers):
        if self.fault == "wrong_range":
            start, end = start + 1, min(end + 1, file.size)
            headers = headers | {"Content-Range": f"bytes {start}-{end - 1}/{file.size}"}
        if self.fault == "gzip":
            headers = headers | {"Content-Encoding": "gzip"}
        self.limit = {"drop": (end - start) // 2, "stall": (end - start) // 2, "trickle": 1}.get(self.fault)
        super().send_range(file, start, end, status, headers)

    def send_chunk(self, file, chunk):
        if self.fault == "garble":
            chunk, self.fault = bytes(8) + chunk[8:], None
        if self.fault == "garble_inside":
            middle, noise = len(chunk) // 2, random.Random(len(self.server.hub.requests)).randbytes(8)
            chunk, self.fault = (chunk[:middle] + noise + chunk[middle + 8 :])[: len(chunk)], None
        if self.limit is not None and len(chunk) >= self.limit:
            super().send_chunk(file, chunk[: self.limit])
            time.sleep(1 if self.fault == "stall" else 0)
            raise ConnectionAbortedError
        if self.limit is not None:
            self.limit -= len(chunk)
        super().send_chunk(file, chunk)


class FaultyHub(LoopbackHub):
    def __init__(self, repo, folder):
        super().__init__(repo, folder, FaultyHandler)
        self.requests = []
        self.faults = []

    def fail(self, fault, where=".tar?", times=1):
        """`fault` is a name, or (status, headers). It strikes the next requests whose path holds `where`."""
        self.faults += [(where, fault)] * times

    def take_fault(self, path):
        with self._lock:
            index = next((i for i, (where, _) in enumerate(self.faults) if where in path), None)
            return None if index is None else self.faults.pop(index)[1]

    def client(self, token=None):
        return Hub(self.repo, self.endpoint, token, QUICK)

    def shard_bytes_since_last_asked(self):
        return self.traffic.pop("shard_bytes", 0)


def publish(hub, houses, name, branch="main"):
    pack_repo(houses, houses.with_name(name))
    return hub.publish(houses.with_name(name), branch)
