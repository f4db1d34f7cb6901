import dataclasses
import json
import re
import shlex
import shutil
from functools import partial
from itertools import dropwhile

import pytest
import typer
from typer.testing import CliRunner

from sista_edge import api
from sista_edge.cli import app
from sista_edge.runtime.data.bit_depth import parse_camera_range
from sista_edge.runtime.data.domain_shifts import SHIFTS
from sista_edge.runtime.data.input_sources import Shard
from tests.helpers import QUICK, QUICK_OPTIONS, ROOT, mark_slow

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def parse_commands(page):
    return [shlex.split(line, comments=True) for line in re.findall("^sista-edge (.*)", page.read_text(), re.MULTILINE)]


def check_arguments(arguments):
    """Parse a command without running it, and check its values against those that the API accepts."""
    options = {}
    group = typer.main.get_command(app)
    command = group.commands[arguments[0]]
    command.callback = options.update
    with pytest.raises(SystemExit) as exit_info:
        group.main(arguments, prog_name="sista-edge")
    assert exit_info.value.code == 0, arguments
    assert options.get("domain") in (None, *SHIFTS), arguments
    Shard.parse(options.get("shard"))
    parse_camera_range(options.get("camera_range"))


@pytest.mark.accuracy
@pytest.mark.parametrize(
    "demo_options", [{"steps": 20, "samples": 400, "epochs": 6}, *mark_slow({})], ids=["brief", "full"]
)
def test_readme_commands_run_and_demo_gains(demo_options, monkeypatch):
    monkeypatch.setattr("sista_edge.commands.demo.adapt", partial(api.adapt, **demo_options))
    results = {}
    offline_commands = dropwhile(lambda arguments: arguments[0] != "demo", parse_commands(ROOT / "README.md"))
    for arguments in offline_commands:
        brief_options = []
        if arguments[0] == "adapt":
            brief_options = ["--samples=200", "--epochs=1"] if "--target" in arguments else QUICK_OPTIONS
        invocation = CliRunner().invoke(app, [*arguments, "--json", *brief_options])
        assert invocation.exit_code == 0, invocation.stderr
        results[arguments[0]] = json.loads(invocation.stdout)
    demo = results["demo"]
    assert demo["after"] > demo["before"] + 0.15 and results["predict"]["images"] == demo["images"]
    assert results["eval"]["compared"]["accuracy"] == demo["before"]
    on_torch = api.eval("demo/target", model="demo/adapted", backend="torch")
    assert on_torch.accuracy == pytest.approx(demo["after"], abs=0.005)


def test_python_example_runs(shot, monkeypatch, capsys):
    adapt = api.adapt
    monkeypatch.setattr(api, "adapt", lambda *arguments, **options: adapt(*arguments, **options, **QUICK))
    shutil.copy(shot, "img.png")
    exec(re.findall("```python(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)[0], {})
    assert capsys.readouterr().out.splitlines()[-1].startswith("image 2 ")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_options_are_valid(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
    for arguments in parse_commands(page):
        check_arguments(arguments)


@pytest.mark.parametrize(
    "command",
    [
        "adapt --shots a.png",
        "adapt --shot a.png --steps many",
        "adapt --shot a.png --method best",
        "adapt --shot a.png --prune all",
        "export --format trt",
        "export --precision bf16",
        "predict a.png --shard 3",
        "shift set --domain D --out copy",
        "shift set --domain A",
    ],
)
def test_invalid_documented_command_is_detected(command):
    with pytest.raises((AssertionError, api.SistaError)):
        check_arguments(command.split())


def test_every_result_field_is_documented():
    page = (ROOT / "docs/api.md").read_text()
    result_types = [value for name in dir(api) if dataclasses.is_dataclass(value := getattr(api, name))]
    assert len(result_types) > 13
    for result_type in result_types:
        assert result_type.__name__ in page
        assert [field.name for field in dataclasses.fields(result_type) if f"`{field.name}`" not in page] == []
