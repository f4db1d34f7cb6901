"""The installed package runs `adapt` outside the checkout."""

import os
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.helpers import QUICK_OPTIONS, ROOT, mark_slow

OFFLINE_OPTIONS = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]


def run_pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, *OFFLINE_OPTIONS], check=True)


def build_wheel(directory):
    run_pip("wheel", ROOT, "--wheel-dir", directory)
    return next(directory.glob("*.whl"))


def get_git_url(directory):
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("get_requirement", [build_wheel, *mark_slow(get_git_url)])
def test_installed_package_adapts(get_requirement, tmp_path, shot):
    site = tmp_path / "site"
    run_pip("install", get_requirement(tmp_path), "--target", site)
    environment = os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}

    def run_python(*arguments):
        return subprocess.check_output([sys.executable, *arguments], env=environment, text=True)

    assert run_python("-c", "import sista_edge; print(sista_edge.__file__)").startswith(str(site))
    assert "verified classifier.onnx" in run_python(site / "bin/sista-edge", "adapt", "--shot", shot, *QUICK_OPTIONS)
    assert (site / "sista_edge/kernels/pruning/prune.cu").is_file()


@pytest.mark.parametrize(("package", "version"), [("torch", "2.11.0a0+eb65b36"), ("torchvision", "0.20.0a0+afc54f7")])
def test_bounds_admit_nvidia_prereleases(package, version):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    specifiers = {item.name: item.specifier for item in map(Requirement, project["dependencies"])}
    assert specifiers[package].contains(version, prereleases=True)


def test_make_explains_how_to_install_missing_interpreter(tmp_path):
    for name in ("Makefile", "pyproject.toml", ".python-version"):
        (tmp_path / name).write_bytes((ROOT / name).read_bytes())
    result = subprocess.run(["make", "test", "PYTHON=./missing"], capture_output=True, text=True)
    assert result.returncode != 0
    assert "uv python install 3.14" in result.stderr
    assert not (tmp_path / ".venv").exists()
