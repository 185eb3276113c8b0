"""Ray clusters that can reach nothing but loopback.

Left alone, Ray reports usage and asks cloud metadata addresses where it is. So all that touches it
runs in a process that `run_confined` starts.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

ROOT = Path(__file__).parents[2]
_MARK = "MOLMO_ASSETS_TEST_CONFINED"
# A new network has loopback alone, and that is down: SIOCSIFFLAGS brings it up.
_LOOPBACK_UP = (
    "import fcntl, os, socket, struct, sys\n"
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x41))\n"
    "os.execvp(sys.argv[1], sys.argv[1:])"
)


def _own_network():
    for flags in ("-n", "-rn"):
        prefix = ["unshare", flags, sys.executable, "-c", _LOOPBACK_UP]
        with suppress(FileNotFoundError):
            if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
                return prefix
    return []


def run_confined(*arguments, timeout_s=900):
    """Runs Python with these arguments, and returns its exit status and all that it printed."""
    # Under /tmp, because Ray's sockets need short paths.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as private:
        Path(private, "ray_bootstrap_config.yaml").write_text("{}")  # With it, Ray asks no metadata address.
        settings = {
            _MARK: "1",
            "HOME": private,
            "RAY_TMPDIR": private,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps every node on 127.0.0.1.
            "PYTHONPATH": str(ROOT),
        }
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "PYTEST_"))}
        command = [*_own_network(), sys.executable, *map(str, arguments)]
        with Path(private, "output").open("w+") as output:
            process = subprocess.Popen(
                command, env=inherited | settings, cwd=ROOT, stdout=output, stderr=output, start_new_session=True
            )
            try:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(timeout_s)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            output.seek(0)
            return process.wait(), output.read()


class _UsageReports(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.reports.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.end_headers()


@contextmanager
def loopback_cluster(**head):
    assert os.environ.get(_MARK), "Start this through run_confined."
    with HTTPServer(("127.0.0.1", 0), _UsageReports) as mock:
        mock.reports = []
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        os.environ["RAY_USAGE_STATS_REPORT_URL"] = f"http://127.0.0.1:{mock.server_port}/"
        import ray
        from ray.cluster_utils import Cluster

        # So that a killed node is noticed in seconds.
        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 4}
        cluster = Cluster()
        try:
            cluster.add_node(node_ip_address="127.0.0.1", include_dashboard=False, _system_config=quick, **head)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
            mock.shutdown()
    # Even with its reports off, a head sends one notice that says so.
    assert not any(report.get("session_id") for report in mock.reports), mock.reports


@contextmanager
def extra_node(cluster, **options):
    """Yields a function that kills it, as a power cut would."""
    node = cluster.add_node(node_ip_address="127.0.0.1", **options)

    def kill():
        if node in cluster.worker_nodes:
            cluster.remove_node(node, allow_graceful=False)

    try:
        yield kill
    finally:
        kill()
