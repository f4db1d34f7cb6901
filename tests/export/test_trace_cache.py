from importlib import metadata
from pathlib import Path

import pytest
import torch
from torch import nn

from sista_edge.export import trace_cache
from sista_edge.export.graph_passes import serialize_model
from sista_edge.export.tracing import trace_module


@pytest.fixture
def export_in_new_process(monkeypatch, tmp_path):
    """Return a function that exports with no state in memory, and returns the graph and whether it traced."""
    monkeypatch.setenv("SISTA_EDGE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(trace_cache, "PACKAGE_DIRECTORY", tmp_path)
    monkeypatch.setattr(trace_cache, "_compute_code_key", trace_cache._compute_code_key.__wrapped__)

    def export_graph(arguments="relu"):
        monkeypatch.setattr(trace_cache, "_traces", {})
        traces = []

        def trace_graph():
            traces.append(trace_module(nn.ReLU(), {"x": torch.zeros(2, 3)}, ["y"]))
            return traces[0]

        return serialize_model(trace_cache.load_trace(arguments, trace_graph), {}), bool(traces)

    return export_graph


def test_second_process_reuses_the_trace_of_equal_arguments(export_in_new_process):
    graph, _ = export_in_new_process()
    assert export_in_new_process() == (graph, False)
    assert export_in_new_process("other") == (graph, True)


def test_source_edit_and_library_upgrade_invalidate_the_trace(export_in_new_process, monkeypatch):
    graph, _ = export_in_new_process()
    Path("generator.py").write_text("# edited")
    assert export_in_new_process() == (graph, True)
    monkeypatch.setattr(metadata, "version", lambda name: "99.0.0")
    assert export_in_new_process() == (graph, True)


@pytest.mark.parametrize("length", [0, trace_cache.CHECKSUM_LENGTH, -1])
def test_truncated_entry_is_replaced(export_in_new_process, length):
    graph, _ = export_in_new_process()
    (path,) = Path("cache/traces").iterdir()
    path.write_bytes(path.read_bytes()[:length])
    assert export_in_new_process() == (graph, True)
    assert export_in_new_process() == (graph, False)


def test_unwritable_cache_does_not_fail_the_export(export_in_new_process):
    Path("cache").touch()
    graph, _ = export_in_new_process()
    assert export_in_new_process() == (graph, True)
