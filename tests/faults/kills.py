"""Kill a forked writer after each of its file operations in turn, and print the bundle states."""

import os
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

from sista_edge.runtime.bundle.manifest import CLASSIFIER, CLASSIFIER_GRAPH, GENERATOR
from sista_edge.runtime.bundle.storage import Bundle, write_bundle
from sista_edge.runtime.system import atomic_io

OUT = Path("out")
MANIFEST = Bundle.open("digits").manifest
NAMES = (CLASSIFIER, GENERATOR, CLASSIFIER_GRAPH)
FILE_OPERATIONS = ("mkdir", "open", "write", "replace", "rename", "unlink", "rmdir")


def replace_bundle(content):
    write_bundle(OUT, MANIFEST, dict.fromkeys(NAMES, content), force=True)


def add_int8_graph():
    Bundle.open(OUT).add_files({"classifier.int8.onnx": b"new"})


def read_state():
    bundle = Bundle.open(OUT)
    (content,) = {bundle.read_file(name) for name in NAMES}
    has_int8 = "int8" in bundle.precisions and bundle.read_file("classifier.int8.onnx")
    return content.decode() + (" and int8" if has_int8 else "")


def run_and_kill(operation, call_index):
    """Run `operation` in a child, with SIGKILL after file operation `call_index`. Return whether it died."""
    if not (child_pid := os.fork()):
        call_indices = count()

        def kill_at_call(frame, event, function):
            is_file_operation = event == "c_return" and function.__name__ in FILE_OPERATIONS
            if is_file_operation and next(call_indices) == call_index:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.setprofile(kill_at_call)
        operation()
        os._exit(0)
    exit_status = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
    assert exit_status in (0, -signal.SIGKILL)
    return exit_status != 0


atomic_io.LOCK_GRACE_SECONDS = -1
for operation in (lambda: replace_bundle(b"new"), add_int8_graph):
    states = []
    for call_index in count():
        shutil.rmtree(OUT, ignore_errors=True)
        replace_bundle(b"old")
        is_killed = run_and_kill(operation, call_index)
        states.append(read_state())
        replace_bundle(b"next")
        assert list(Path().iterdir()) == [OUT], "the next write must remove the temporary files"
        if not is_killed:
            break
    print(*dict.fromkeys(states), sep=", ")
