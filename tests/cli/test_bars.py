from molmo_assets.cli.bars import Bars


def test_a_log_shows_bytes_rate_and_time_left(capsys):
    now = [0.0]
    with Bars(lambda: now[0]) as bars:
        bars.begin_shards({"a": 1, "b": 3, "c": 236})
        first, second = bars.of_shard("a"), bars.of_shard("b")
        first.begin("download", 4 * 10**9, "bytes")
        second.begin("convert", 100, "episodes")
        for now[0] in range(40):
            first.advance(10**8)
            second.advance()
        now[0] = 40
        bars.end_shard("a", succeeded=True)
        now[0] = 120
        bars.end_shard("b", succeeded=False)
    assert capsys.readouterr().err.splitlines() == [
        "a download: 3.1 GB of 4.0 GB, 100.0 MB/s, about 9 s left (in all: 3.1 GB downloaded, 103.3 MB/s)",
        "[1/3] a done (4.0 GB downloaded, 100.0 MB/s, about 2 h 39 min left)",
        "[2/3] b FAILED (4.0 GB downloaded, about 1 h 58 min left)",
    ]
