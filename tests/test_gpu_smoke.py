"""The first thing that `pytest -m gpu` runs: the checks of `hotplate doctor`, on one block."""

import pytest
import torch

from hotplate.cli.smoke_process import smoke_test

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    found = smoke_test(torch.device("cuda", 0), tmp_path_factory.mktemp("smoke"))
    return {finding.name: finding for finding in found}


@pytest.mark.parametrize("name", ["build", "run", "stream", "capture", "swap"])
def test_one_block(findings, name):
    finding = findings.get(f"test {name}", findings["test build"])  # whose failure skips some
    assert finding.remedy is None, finding.detail
    assert finding.name == f"test {name}"
