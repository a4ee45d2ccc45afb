"""The main example and the notebooks. Run them with `pytest -m whole_programs -n 0`."""

import os
import pathlib
import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.whole_programs
ROOT = pathlib.Path(__file__).parents[2]
SECONDS = 300


def test_segment_brain(tmp_path):
    command = [sys.executable, ROOT / "examples" / "segment_brain.py"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=SECONDS)
    assert run.returncode == 0, run.stderr
    line = r"held-out Dice: (\S+) \(best thresholds: (\S+)\)\n$"
    score, baseline = map(float, re.search(line, run.stdout).groups())
    assert score >= 0.93 > baseline
    assert {path.name for path in tmp_path.iterdir()} == {"brain.png", "brain.jaxexport"}


def test_port_from_torch(tmp_path):
    command = [sys.executable, "-m", "examples.port_from_torch"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    run = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=SECONDS
    )
    assert run.returncode == 0, run.stderr
    classes = re.findall(r"ImageNet class (\d+)", run.stdout)
    assert len(classes) == 4
    assert all(281 <= int(each) <= 285 for each in classes)  # ImageNet's domestic cats.


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem
)
def test_notebook(path, tmp_path):
    jupyter = pathlib.Path(sys.executable).with_name("jupyter-execute")
    copy = tmp_path / path.name
    subprocess.run([jupyter, path, f"--output={copy}"], check=True, timeout=SECONDS)
    assert "image/png" in copy.read_text()
