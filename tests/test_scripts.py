"""The demo and the benchmark, cut short."""

import os
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = pytest.mark.slow


def run_script(*arguments):
    environment = os.environ | {"XLA_FLAGS": "", "JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_demo_is_killed_resumes_and_ends_bit_identical():
    output = run_script("scripts/demo.py", "--steps", "40")
    for line in ("SIGKILL at step 22", "Resumed killed from step", "They are bit-identical", "newest, last 2"):
        assert line in output


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_benchmark_compares_with_orbax_and_cleans_up(tmp_path):
    (tmp_path / "disk").mkdir()
    output = run_script(
        "scripts/benchmark", "smoke-loop", "--directory", tmp_path / "disk", "--chart", tmp_path / "chart.png"
    )
    assert "| Keeper | " in output and "| Orbax | " in output and "x) |" in output and "Lost: first" in output
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")
    assert list((tmp_path / "disk").iterdir()) == []
