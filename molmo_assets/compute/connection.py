"""This process's connection to Ray. It joins the cluster at an address, and never starts one."""

import os
import signal
import socket
import threading
from typing import Any

from molmo_assets.core.errors import FatalError, UsageError

_REACH_TIMEOUT_S = 10.0
# Ray reads these when it is imported.
_SETTINGS = {
    "RAY_ENABLE_AUTO_CONNECT": "0",  # Else any call without a connection starts a cluster.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Else `uv run` uploads the working folder, and a home in it.
}
_joined: str | None = None
_joining = threading.Lock()


def connect(address: str) -> Any:
    """The `ray` module, connected. A process can be in one cluster at a time."""
    with _joining:
        return _connect(address)


def _connect(address: str) -> Any:
    global _joined
    ray = _import_ray()
    if ray.is_initialized():
        if address in (_joined, ray.get_runtime_context().gcs_address):
            return ray
        if _joined is None:
            raise UsageError(
                f"This process already uses another Ray cluster than {address}. Set compute.address to it."
            )
        ray.shutdown()
    _joined = None
    _require_listener(address)
    # Ray prints news of lost nodes on stdout, which is for results, and has no public switch for that.
    ray._private.worker._worker_logs_enabled = False
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address, log_to_driver=False, logging_level="ERROR")
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise FatalError(
            f"The Ray cluster at {address} cannot be joined: {str(error).strip().rstrip('.')}. Run this on one of its "
            f"nodes (`ray start --address={address} --num-cpus=0` makes one), with its versions of Ray and Python."
        ) from None
    finally:
        if on_sigterm is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler would go around Dagster's.
    _joined = address
    return ray


def _import_ray() -> Any:
    os.environ.update(_SETTINGS)
    try:
        import ray
    except ImportError:
        raise UsageError("compute.executor: ray needs Ray. Run `pip install 'molmo-assets[ray]'`.") from None
    return ray


def _require_listener(address: str) -> None:
    """Ray would keep trying for many minutes."""
    host, _, port = address.rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _REACH_TIMEOUT_S) as connection:
            connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            # gRPC answers this in binary, or hangs up if it wants TLS. The dashboard answers in text.
            if b" " <= connection.recv(1) <= b"~":
                raise OSError("another service answers there")
    except (OSError, UnicodeError) as error:
        raise FatalError(
            f"No Ray cluster answers at {address} ({getattr(error, 'strerror', None) or error}). Start one with "
            "`ray start --head --disable-usage-stats`, or correct compute.address; the usual port is 6379."
        ) from None
