import ast
import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import pytest
import typer
from typer.testing import CliRunner

from sista_edge import api, cli, options
from sista_edge.cli import app
from sista_edge.console import execution, progress_display
from sista_edge.console.execution import render_flags
from sista_edge.console.formatters import format_table
from sista_edge.kernels.hardware.gpus import find_driver
from sista_edge.progress import Stage
from sista_edge.runtime.bundle.storage import BUILT_IN_DIRECTORY
from sista_edge.runtime.data.domain_shifts import SHIFTS
from sista_edge.runtime.system import host_memory
from tests.helpers import QUICK_OPTIONS, ROOT, replace_file, start_python


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def run_json(*arguments):
    result = run_cli(*arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def flags():
    group = typer.main.get_command(app)
    return execution.list_flags(group.context_class(group))


def test_every_command_prints_one_json_object(shot, labeled):
    assert run_json("train", labeled, "--out=own", "--width=8", "--effort=0.001")["images"] == 30
    assert run_json("adapt", "--shot", shot, "--model=own", *QUICK_OPTIONS)["verified"]
    assert len(run_json("export", "--model=adapted")["files"]) == 2
    assert run_json("verify", "--model=adapted")["passed"]
    assert run_json("sample", "--model=adapted", "--out=samples", "--count=3")["generator"] == "target"
    assert run_json("predict", "samples", "--model=adapted")["predictions"][2].keys() >= {"path", "label", "confidence"}
    assert run_json("shift", labeled, "--domain=C", "--out=sketches")["images"] == 30
    scores = run_json("eval", labeled, "--model=digits")
    assert scores["images"] == 30 and scores["accuracy"] > 0.9


def test_adapt_reports_fallback_to_digits(shot):
    result = run_cli("adapt", "--shot", shot, *QUICK_OPTIONS)
    assert result.exit_code == 0 and "built-in 'digits'" in result.stderr
    assert Path("adapted.preview.png").is_file()


def test_adapt_reports_kept_source_classifier(labeled):
    result = run_cli("adapt", "--method=bn", "--shot", labeled / "3/0.png", "--shot", labeled / "4/0.png")
    assert result.exit_code == 0 and "Kept the source classifier" in result.stdout
    assert "from 2 images" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--shot=missing.png"], "missing.png does not exist"),
        (["--shot=empty.png"], "empty.png is empty"),
        (["--shot=text.png"], "text.png is not an image"),
        (["--shot=occupied"], "occupied holds no images"),
        (["--shot=good.png", "--model=bundle"], "is damaged"),
        (["--shot=good.png", "--model=nowhere"], "no bundle at nowhere"),
        (["--shot=good.png", "--out=occupied"], "occupied already exists"),
        (["--shot=good.png", "--out=text.png/below"], "not a writable"),
    ],
)
def test_expected_failure_prints_one_error_line(shot, bundle, arguments, expected):
    Path("good.png").write_bytes(shot.read_bytes())
    Path("empty.png").touch()
    Path("text.png").write_text("hello")
    Path("occupied").mkdir()
    (bundle / "generator.safetensors").write_bytes(b"")
    result = run_cli("adapt", *arguments)
    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    assert expected in line


@pytest.mark.parametrize("json_option", [[], ["--json"]])
@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("adapt --shot=a --target=b", "--shot or --target"),
        ("predict a.png", "Pass --model"),
        ("predict a.png --top-k=many", "--top-k"),
        ("predict a.png --unknown", "--unknown"),
        ("predict a.png --backend=jax", "'--backend': 'jax' is not one of"),
        ("predict a.png --precision=bf16", "'--precision': 'bf16'"),
        ("export --precision=auto", "'--precision': 'auto'"),
        ("export --format=trt", "'--format': 'trt'"),
        ("train data --out=a --precision=fp16", "'--precision': 'fp16'"),
        ("sample --out=a --precision=int8", "'--precision': 'int8'"),
        ("sample --out=a --prune=all", "'--prune': 'all'"),
        ("adapt --method=best", "'--method': 'best'"),
        ("import --out=a --interpolation=area", "'--interpolation': 'area'"),
        ("shift a.png --out=a", "Missing option '--domain'"),
        ("unknown", "No such command"),
    ],
)
def test_usage_error_prints_one_line_and_exits_2(command_line, expected, json_option):
    result = run_cli(*command_line.split(), *json_option)
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 2 and line.startswith("error: ") and expected in line
    assert result.stdout == (json.dumps({"error": line.removeprefix("error: ")}) + "\n" if json_option else "")


def test_no_arguments_print_help_and_exit_2():
    result = run_cli()
    assert result.exit_code == 2 and result.stdout == run_cli("--help").stdout


def test_help_lists_choices():
    text = run_cli("adapt", "--help").stdout
    for choices in (options.Backend, options.MethodName, options.PruneMode, options.SAMPLING_PRECISIONS):
        assert "|".join(choices) in text


def test_domain_choices_match_shifts_and_ignore_case(shot):
    assert get_args(cli.Domain) == tuple(SHIFTS)
    assert run_json("shift", shot, "--domain=c", "--out=first")["domain"] == "C"
    assert run_json("shift", shot, "--domain=HAZE", "--out=second")["domain"] == "haze"


@pytest.mark.parametrize(
    ("arguments", "modules"),
    [
        (["--help"], {"torch", "numpy"}),
        (["--version"], {"torch", "numpy"}),
        (["predict", "{shot}", "--model=digits", "--out=rows.csv"], {"torch", "rich"}),
    ],
)
def test_command_does_not_import_slow_modules(shot, arguments, modules):
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import sista_edge.__main__"
    process = start_python("-c", script, *(word.format(shot=shot) for word in arguments))
    imported = process.communicate()[0].splitlines()[-1].split()
    assert process.returncode == 0 and "typer" in imported and modules.isdisjoint(imported)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass `source_data`, or `force=True`.", "Pass --source-data, or --force."),
        ("Use `device='cpu'` (or `export=False`).", "Use --device cpu (or --no-export)."),
        ("`top_k`: use `limit=3`", "--top-k: use --limit 3"),
        ("`data`, `source`, `sources`, `progress`, `weights_only=False`, `force=False`", None),
        ("`out`.png, set/`model` and the class '`force`'", None),
    ],
)
def test_render_flags_rewrites_only_options(flags, message, expected):
    assert render_flags(message, flags) == (expected or message)


def test_messages_in_results_are_rendered_but_paths_are_not(monkeypatch, shot):
    result = api.predict(shot, model="digits")
    row = api.Prediction("`out`", label="`force`", error="Pass `camera_range`.")
    result = replace(result, predictions=[row], unreadable=1, first_error=row.error)
    monkeypatch.setattr(api, "predict", lambda **_: result)
    process = run_cli("predict", "a.png", "--json")
    fields = json.loads(process.stdout)
    assert fields["predictions"] == [vars(row) | {"error": "Pass --camera-range."}]
    assert fields["first_error"] == "Pass --camera-range." and "Pass --camera-range." in process.stderr


def test_skip_reasons_are_rendered(monkeypatch):
    result = api.VerificationResult(True, (), "cpu", {"tensorrt": "Pass `backend='tensorrt'`."})
    monkeypatch.setattr(api, "verify", lambda **_: result)
    assert run_cli("verify").stdout == "Skipped tensorrt: Pass --backend tensorrt.\n"
    assert run_json("verify")["skipped"] == {"tensorrt": "Pass --backend tensorrt."}


def test_error_cells_on_stdout_are_rendered_but_paths_are_not(monkeypatch):
    def write_row(out, **_):
        out.write('a `out` b.png,,,"Too dark, so set `camera_range`."\n')
        raise api.SistaError("stop")

    monkeypatch.setattr(api, "predict", write_row)
    assert run_cli("predict", "a.png").stdout == 'a `out` b.png,,,"Too dark, so set --camera-range."\n'


def test_lineage_notes_are_rendered(monkeypatch):
    result = replace(api.inspect(model="digits"), lineage=({"notes": ["Pass labeled `source_data`."]},))
    monkeypatch.setattr(api, "inspect", lambda **_: result)
    assert run_json("inspect")["lineage"] == [{"notes": ["Pass labeled --source-data."]}]


def test_library_strings_contain_no_flags(flags):
    """The library names API parameters in backticks, and builds command lines with `format_command`."""
    package = ROOT / "sista_edge"
    violations = []
    for path in sorted(set(package.rglob("*.py")) - {package / "cli.py", *package.glob("console/*.py")}):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                # A value after `=` marks another program's option, such as NVRTC's --std=c++17.
                words = set(re.findall(r"--[a-z][a-z-]*+(?!=)", node.value))
                violations += [f"{path.relative_to(package)}:{node.lineno}: {flag}" for flag in words & flags]
    assert not violations


@pytest.mark.parametrize(
    "command_line",
    ["adapt", "train a --out=b", "sample --out=a", "export", "verify", "bench", "demo", "predict a", "eval a"],
)
def test_only_torch_commands_tune_the_allocator(monkeypatch, command_line):
    def raise_error(**_):
        raise api.SistaError(f"{len(mallopt_calls)} calls")

    name = command_line.split()[0]
    mallopt_calls = []
    libc = SimpleNamespace(mallopt=lambda *values: mallopt_calls.append(values), malloc_trim=lambda _: None)
    monkeypatch.setattr(host_memory, "_libc", libc)
    monkeypatch.setattr(api, name, raise_error)
    is_tuned = run_cli(*command_line.split()).stderr != "error: 0 calls\n"
    assert is_tuned == (name not in ("predict", "eval"))


def test_table_cells_are_plain_text_and_never_wrap():
    long_name = "word " * 100 + "end"
    rows = [["[red]:cat:[/red]", "1"], ["猫\n", "100"], [long_name, "10"]]
    assert list(format_table(rows)) == [f"{'[red]:cat:[/red]':503}    1", f"{'猫?':502}  100", f"{long_name}   10"]


def test_progress_is_logged_only_before_rows_on_stdout(capsys):
    stream = progress_display.RowStream()
    stream.report_progress("Before", 0, 1)
    stream.write("path\n")
    stream.report_progress("After", 0, 1)
    assert capsys.readouterr() == ("path\n", "Before: 0/1\n")


def test_verify_exits_1_on_a_mismatch(bundle):
    replace_file(bundle, "classifier.onnx", (BUILT_IN_DIRECTORY / "classifier.onnx").read_bytes())
    result = run_cli("verify", "--model", bundle)
    assert result.exit_code == 1 and "FAILED" in result.stdout


def test_unreadable_file_exits_1_and_keeps_other_rows(shot):
    result = run_cli("predict", "missing.png", shot, "--model=digits")
    assert result.exit_code == 1 and "1 of 2 files" in result.stderr
    assert [row.split(",")[0] for row in result.stdout.splitlines()] == ["path", "missing.png", str(shot)]


@pytest.mark.parametrize(
    "signal_number",
    [
        signal.SIGTERM,
        pytest.param(signal.SIGINT, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, marks=pytest.mark.slow),
    ],
)
def test_signal_during_write_leaves_no_bundle(shot, tmp_path, signal_number):
    script = f"""
import os, signal
from sista_edge.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
calls = iter(range(100))
os.fsync = lambda file: next(calls) == 3 and os.kill(os.getpid(), {int(signal_number)})
main()
"""
    process = start_python("-c", script, "adapt", "--shot", shot, "--no-export", *QUICK_OPTIONS)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == (-signal_number if signal_number == signal.SIGKILL else 128 + signal_number)
    assert not Path("adapted").exists() and not list(tmp_path.rglob("manifest.json"))
    if signal_number != signal.SIGKILL:
        assert not list(tmp_path.iterdir())


@pytest.mark.skipif(bool(find_driver().gpus), reason="needs a machine with no GPU")
@pytest.mark.parametrize("command", ["adapt", "predict", "eval", "sample", "verify", "export"])
def test_tensorrt_without_a_gpu_exits_1_with_the_cause_and_the_fix(command, shot, labeled, tmp_path):
    inputs = {"adapt": ["--shot", shot], "predict": [shot], "eval": [labeled], "sample": ["--out=samples"]}
    option = "--format=tensorrt" if command == "export" else "--backend=tensorrt"
    result = run_cli(command, *inputs.get(command, []), "--model=digits", option)
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1 and "needs an NVIDIA GPU" in line and "doctor" in line
    assert not list(tmp_path.iterdir())


def test_plain_progress_lines_show_the_remaining_time(monkeypatch, capsys):
    times = iter([0, 2, 10, 20, 45])
    monkeypatch.setattr(progress_display, "time", SimpleNamespace(monotonic=lambda: next(times)))
    with progress_display.show_progress() as progress:
        for done in (0, 2, 10, 20, 45):
            progress("Stage", done, 100)
    expected = ["Stage: 0/100", "Stage: 10/100, 0:01:30 remaining", "Stage: 45/100, 0:00:55 remaining"]
    assert capsys.readouterr().err.splitlines() == expected


@pytest.mark.parametrize(
    "arguments", [["--help"], ["predict", "{shot}"], ["predict", "missing.png", "--json"], ["inspect"]]
)
def test_full_stdout_gives_one_error_line(shot, arguments):
    command = [sys.executable, "-m", "sista_edge", *(word.format(shot=shot) for word in arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "SISTA_EDGE_MODEL": "digits"}
    with Path("/dev/full").open("w") as full_device:
        process = subprocess.run(command, stdout=full_device, stderr=subprocess.PIPE, text=True, env=environment)
    assert process.returncode == 1
    lines = [line for line in process.stderr.splitlines() if not line.startswith(Stage.PREDICT.value)]
    assert lines == ["error: Cannot write to standard output: No space left on device."]
