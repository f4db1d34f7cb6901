import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from sista_edge import api, cli
from sista_edge.errors import BackendError
from sista_edge.runtime.adapt.methods import NARROW_PRESET
from tests.helpers import read_directory


@pytest.mark.slow
def test_every_backend_and_stage_is_timed_and_no_file_is_kept(adapted):
    before = read_directory(adapted)
    result = api.bench(model=adapted, device="cpu")
    on_torch, on_onnxruntime = result.backends
    assert (on_torch.backend, on_onnxruntime.backend) == ("torch", "onnxruntime")
    assert 0 < on_onnxruntime.peak_bytes < on_torch.peak_bytes  # so it never loaded PyTorch
    sampling = next(stage for stage in result.stages if stage.stage == "Sampling")
    assert sampling.units < sampling.full_units == NARROW_PRESET.twin_sample_count
    assert sampling.seconds < sampling.full_seconds < result.adapt_seconds
    assert read_directory(adapted) == before and not list(Path().iterdir())


def test_explicit_backend_runs_or_fails(adapted):
    options = ["bench", "--model", str(adapted), "--backend", "onnxruntime", "--no-stages", "--device", "cpu"]
    header, row = CliRunner().invoke(cli.app, options).stdout.splitlines()
    assert "Images/s" in header and row.startswith("onnxruntime (cpu) in fp32")
    failed = CliRunner().invoke(cli.app, [*options, "--precision", "int8", "--json"])
    assert failed.exit_code == 1 and "--precision int8" in json.loads(failed.stdout)["error"]
    with pytest.raises(BackendError, match="--precision fp16"):
        api.bench(model=adapted, precision="fp16")
