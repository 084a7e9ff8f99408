"""`hotplate bench --suites start`. Its structure is checked, and never its speed."""

import json

import pytest

from hotplate.cli import main


@pytest.mark.slow
def test_every_figure_of_a_bundle_is_measured(small, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    small.pipeline().save_pretrained(tmp_path / "model")
    flags = "--suites start --contenders hotplate --no-compile --steps 1 --rounds 1 --memory 300KiB"
    files = ["--model", str(tmp_path / "model"), "--json", str(tmp_path / "bench.json")]
    assert main(["bench", *files, *flags.split()]) == 0
    suite = json.loads((tmp_path / "bench.json").read_text())["suites"]["start"]
    assert [row["memory"] for row in suite["rows"]] == [None, 300 << 10]
    for target in suite["targets"]:
        needs_a_peer = target["name"].endswith(("plain", "compile-whole", "flashpack"))
        assert (target["value"] is None) == needs_a_peer
