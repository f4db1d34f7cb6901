"""Runs scenarios.py in a process whose libcuda is driver.cpp."""

import os
import platform
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.helpers import ROOT, start_python

TEST_DIRECTORY = Path(__file__).parent


def test_gpu_paths_with_mock_driver(tmp_path, monkeypatch, exported, pytestconfig):
    pytest.importorskip("cuda.bindings")
    library = tmp_path / "libcuda.so.1"
    subprocess.run(["g++", "-shared", "-fPIC", TEST_DIRECTORY / "driver.cpp", "-o", library], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SISTA_EDGE_TENSORRT_RTX", "1")
    monkeypatch.setenv("EXPORTED_BUNDLE", str(exported))
    options = ("-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'runs'}")
    options += ("-m", pytestconfig.getoption("markexpr"))
    report = tmp_path / "report.xml"
    process = start_python("-m", "pytest", *options, f"--junitxml={report}", TEST_DIRECTORY / "scenarios.py", cwd=ROOT)
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stdout + stderr

    skipped_names = [case.get("name") for case in ElementTree.parse(report).findall(".//testcase[skipped]")]
    if skipped_names and platform.machine() != "x86_64":  # TensorRT-RTX has no other build
        pytest.skip(f"the other scenarios passed, but these were skipped: {', '.join(skipped_names)}")
    assert not skipped_names, stdout
