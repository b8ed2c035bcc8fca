import json
import os
import subprocess
import sys

import pytest
from support import ROOT


@pytest.mark.slow
def test_a_training_loop_that_is_killed_at_random_loses_no_step_and_ends_bit_identical(tmp_path):
    command = [sys.executable, ROOT / "scripts" / "kill_loop.py", "--kills", "6", "--folder", tmp_path]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": ""}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert result.returncode == 0, result.stderr
    assert sum(json.loads(result.stdout)["landed_in"].values()) == 6
