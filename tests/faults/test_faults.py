import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from sista_edge import api
from sista_edge.commands import adapt
from sista_edge.errors import OutOfMemoryError, SistaError
from sista_edge.runtime.bundle.manifest import CLASSIFIER, GENERATOR
from sista_edge.runtime.bundle.storage import Bundle, write_bundle
from sista_edge.runtime.infer.onnx_runner import OnnxRunner
from tests.helpers import QUICK, ROOT, list_names, read_directory, start_python

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def test_sigkill_at_any_file_operation_leaves_old_or_new_bundle():
    output, errors = start_python(Path(__file__).with_name("kills.py")).communicate()
    assert (errors, output) == ("", "old, new\nold, old and int8\n")


@pytest.mark.parametrize("force", [False, True])
def test_concurrent_writers_leave_one_complete_bundle(force):
    manifest = Bundle.open("digits").manifest
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(4)

    def run_writer(index):
        barrier.wait()
        try:
            write_bundle(Path("out"), manifest, dict.fromkeys((CLASSIFIER, GENERATOR), b"%d" % index), force=force)
        except SistaError as error:
            sys.exit(3 if "already exists" in str(error) else 1)

    for _ in range(3):
        processes = [context.Process(target=run_writer, args=[index]) for index in range(4)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        assert sorted(process.exitcode for process in processes) == ([0] * 4 if force else [0, 3, 3, 3])
        bundle = Bundle.open("out")
        assert bundle.read_file(CLASSIFIER) == bundle.read_file(GENERATOR) and list_names() == ["out"]
        shutil.rmtree("out")


def run_in_mount_namespace(script, *arguments):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs user namespaces, to mount a small file system")
    command = ["unshare", "-rm", "sh", "-ec", script, sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})


def test_full_disk_leaves_bundle_unchanged(bundle, shot):
    Path("run.py").write_text(f"""
from sista_edge.cli import app
for arguments in (["adapt", "--shot={shot}", "--steps=1", "--samples=16", "--epochs=1", "--no-guard",
              "--out=disk/bundle", "--force"],
             ["export", "--model=disk/bundle", "--precision=fp16"]):
    try:
        app(arguments)
    except SystemExit as error:
        print(error.code)
""")
    size = sum(file.stat().st_size for file in bundle.iterdir()) + 200_000
    mount = f"mkdir disk; mount -t tmpfs -o size={size} none disk"
    result = run_in_mount_namespace(f'{mount}; cp -r bundle disk; "$0" run.py; cp -r disk after')
    assert result.stdout == "1\n1\n"
    assert result.stderr.count("No space left") == 2 and "Traceback" not in result.stderr
    assert list_names("after") == ["bundle"]
    assert read_directory(Path("after/bundle")) == read_directory(bundle)


def test_predict_works_with_read_only_home(exported, shot, monkeypatch):
    for name in ("SISTA_EDGE_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    script = 'mkdir home; mount -t tmpfs -o ro none home; HOME="$PWD/home" "$0" -m sista_edge predict "$@"'
    result = run_in_mount_namespace(script, shot, "--model", exported)  # an int8 graph triggers a cache write
    assert result.returncode == 0 and shot.name in result.stdout


def test_predict_reduces_batch_size_when_out_of_memory(labeled, monkeypatch):
    expected = [row.label for row in api.predict(labeled, model="digits").predictions]
    original = OnnxRunner.compute_logits

    def limit_batch_size(max_batch_size):
        def compute_logits(runner, pixels):
            return original(runner, pixels) if len(pixels) <= max_batch_size else np.empty(2**50, np.uint8)

        monkeypatch.setattr(OnnxRunner, "compute_logits", compute_logits)

    limit_batch_size(4)
    assert [row.label for row in api.predict(labeled, model="digits").predictions] == expected
    limit_batch_size(0)
    with pytest.raises(OutOfMemoryError):
        api.predict(labeled, model="digits")


def test_adapt_out_of_memory_error_has_hint(shot, monkeypatch):
    monkeypatch.setattr(adapt, "run_method", lambda *_: torch.empty(2**50))
    with pytest.raises(OutOfMemoryError, match="`samples`"):
        api.adapt(shot, **QUICK)
    assert not list_names()
