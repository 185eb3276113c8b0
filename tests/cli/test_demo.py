import socket

import pytest
import requests

from tests.support import truth
from tests.support.commands import cli, start_cli

ASSETS = "{assetNodes {assetKey {path} assetMaterializations(limit: 1) {runId} partitionStats {numMaterialized}}}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_the_demo_ends_in_a_ui_with_every_asset_materialized(tmp_path):
    port = free_port()
    with start_cli("demo", "--home", tmp_path, "--port", port) as demo:
        try:
            said = ""
            for line in demo.stderr:
                said += line
                if "The Dagster UI is at" in line:
                    break
            assert "synthetic" in said
            answer = requests.post(f"http://127.0.0.1:{port}/graphql", json={"query": ASSETS}, timeout=60).json()
        finally:
            demo.terminate()
    assert demo.returncode == 0
    nodes = answer["data"]["assetNodes"]
    assert len(nodes) == 14
    assert all(node["assetMaterializations"] for node in nodes)
    assert {node["partitionStats"]["numMaterialized"] for node in nodes if node["partitionStats"]} == {4}
    assert truth.serials_in_cosmos(tmp_path / "exports/demo/cosmos/train") == truth.FRANKA_TRAIN | truth.RBY1_TRAIN
    with pytest.raises(requests.ConnectionError):
        requests.get(f"http://127.0.0.1:{port}/server_info", timeout=5)

    report = cli("demo", "--home", tmp_path, "--no-ui", "--json").json
    assert (report["work"], report["synthetic"]) == ({}, True)


def test_a_port_in_use_is_refused_before_any_work(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = cli("demo", "--home", tmp_path / "home", "--port", taken.getsockname()[1], status=2)
    assert "Choose another with --port" in result.err
    assert not (tmp_path / "home").exists()


def test_status_of_an_empty_home_says_how_to_start(tmp_path):
    assert "molmo-assets demo" in cli("status", "--home", tmp_path).out
