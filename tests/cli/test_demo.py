import socket

from tests.support.commands import cli


def test_a_port_in_use_is_refused_before_any_work(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("demo", "--home", tmp_path / "home", "--port", taken.getsockname()[1], status=2)
    assert "Choose another with --port" in result.err
    assert not (tmp_path / "home").exists()
