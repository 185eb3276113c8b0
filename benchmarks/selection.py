"""Scouting, the disk budget and queries. Bytes are counted at the hub."""

from pathlib import Path

import duckdb
import zstandard

from benchmarks import data
from benchmarks.hub import serving
from benchmarks.measure import Figures, command
from molmo_assets.demo.packing import house_package, pack_repo, tar_bytes
from tests.support.disk import bytes_in, peak_of

_HOUSES, _ALLOWANCE, _CATALOG_ROWS = 12, 256_000, 1_700_000


def selection(house: Path, work: Path, _: Path) -> Figures:
    pack_repo(data.copies(house, work / "houses", _HOUSES), work / "repo", packages_per_shard=1)
    with serving(work / "repo") as hub:

        def bytes_read(home: str, status: int = 0, **keys: object) -> int:
            command("run", data.write_recipe(work, **keys), "--home", work / home, status=status)
            return hub.traffic.pop("shard_bytes", 0)

        few = {"source": {"max_shards": 4}, "status": 1}  # A recipe that keeps no episode fails.
        read = bytes_read("scouted", select={"where": "object = 'unicorn'"}, **few) / 4
        yield "the h5 file's share of a package, compressed", "", _h5_bytes(house) / len(house_package(house))
        yield (
            "scouting: bytes, against 1.3 times that share and 256 kB",
            "<= 1",
            read / (1.3 * _h5_bytes(house) + _ALLOWANCE),
        )
        yield "scouting for a second filter: bytes", "0", bytes_read("scouted", select={"where": "steps < 0"}, **few)

        budget = bytes_in(work / "houses") // 10
        with peak_of(work / "small/raw") as peak:
            bytes_read("small", keep_raw=False, disk_budget=budget, validate={"video": "structure"}, exports=["cosmos"])
        yield "raw bytes at their peak, against a budget of a tenth of the source", "<= 1", peak[0] / budget

    _multiply_catalog(work / "small/catalog/episodes.parquet")
    sql = "SELECT config, object, count(*), avg(steps), avg(success::INT) FROM episodes GROUP BY ALL ORDER BY ALL"
    cost = command("query", sql, "--home", work / "small")
    yield "a grouped query over 1.7 million episodes: seconds", "< 2", cost.wall_s
    yield "a grouped query over 1.7 million episodes: peak MB", "< 1000", cost.peak_mb


def _h5_bytes(house: Path) -> int:
    return len(zstandard.compress(tar_bytes((path.name, path.read_bytes()) for path in house.glob("*.h5"))))


def _multiply_catalog(path: Path) -> None:
    """With the variety of the release, so that the file does not shrink to nothing."""
    varied = """md5(n::TEXT)[:16] AS episode_id, md5(n::TEXT) AS content_hash, 'Config' || n // 190000 AS config,
        'house_' || n // 5 AS house, 'object ' || hash(n) % 900 AS object, 'Pick up ' || hash(n) % 9000 AS instruction,
        (51 + hash(n) % 364)::BIGINT AS steps, hash(n) % 10 > 0 AS success, random() AS path_length"""
    rows = f"SELECT e.* REPLACE ({varied}) FROM (FROM read_parquet($path) LIMIT 1) e, range({_CATALOG_ROWS}) t(n)"
    duckdb.sql(rows, params={"path": str(path)}).write_parquet(f"{path}.new", compression="zstd")
    Path(f"{path}.new").replace(path)
