"""A SOCKS5 proxy that leads to loopback alone."""

import select
import socket
import struct
import threading
from contextlib import contextmanager, suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer


class _Relay(StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        with suppress(OSError, IndexError):
            self.rfile.read(1)
            self._sized()
            self.wfile.write(b"\5\2" if self.server.login else b"\5\0")
            if self.server.login:
                _, user, password = self.rfile.read(1), self._sized(), self._sized()
                is_known = (user.decode(), password.decode()) == self.server.login
                self.wfile.write(b"\1\0" if is_known else b"\1\1")
                if not is_known:
                    return
            host = socket.inet_ntoa(self.rfile.read(4)) if self.rfile.read(4)[3] == 1 else self._sized().decode()
            (port,) = struct.unpack("!H", self.rfile.read(2))
            if host != "127.0.0.1" or port in self.server.barred:
                return self.wfile.write(b"\5\2\0\1" + bytes(6))
            with socket.create_connection((host, port)) as far:
                self.wfile.write(b"\5\0\0\1" + bytes(6))
                self._relay(far, self.server.sent.setdefault(port, bytearray()))

    def _sized(self):
        return self.rfile.read(self.rfile.read(1)[0])

    def _relay(self, far, sent):
        while data := (ready := select.select([self.request, far], [], [])[0][0]).recv(1 << 16):
            sent += data if ready is self.request else b""
            (far if ready is self.request else self.request).sendall(data)


@contextmanager
def socks_proxy(login=None):
    """`sent` has, by port, what clients sent through it."""
    with ThreadingTCPServer(("127.0.0.1", 0), _Relay) as server:
        server.daemon_threads, server.login, server.sent, server.barred = True, login, {}, set()
        server.address = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()
