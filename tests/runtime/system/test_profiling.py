"""The stage recorder."""

import mmap

from sista_edge.progress import Progress, Stage
from sista_edge.runtime.system.profiling import StageRecorder
from sista_edge.runtime.system.torch_config import CPU


def test_recorder_measures_each_stage_separately(monkeypatch):
    recorder = StageRecorder(CPU)
    progress = Progress(recorder)
    for done, timestamp in ((0, 0), (4, 9), (8, 11), (12, 13)):
        monkeypatch.setattr(recorder, "_read_clock", lambda timestamp=timestamp: timestamp)
        progress.report_units(Stage.SAMPLE, done, 12)
    progress.report_loss(Stage.SAMPLE, 0.25)
    # An explicit mapping, because malloc may reuse or keep memory that earlier tests in this process freed.
    mmap.mmap(-1, 200_000_000, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE).close()
    monkeypatch.setattr(recorder, "_read_clock", lambda: 14)
    progress.report_units(Stage.VALIDATE, 0, 1)
    monkeypatch.setattr(recorder, "_read_clock", lambda: 15)

    sampling, validation = recorder.finish_records().values()

    assert (sampling.seconds, sampling.unit_seconds, sampling.losses) == (14, 0.5, [0.25])
    assert (validation.seconds, validation.losses) == (1, [])
    assert sampling.peak_bytes > validation.peak_bytes + 150e6
