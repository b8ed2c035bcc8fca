"""When SLURM will end this job."""

import os
import re
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress


def job_end_time(environ: Mapping[str, str] = os.environ) -> float | None:
    """In seconds since the epoch. None outside SLURM, and for a job without a time limit."""
    if environ.get("SLURM_JOB_END_TIME", "").isdecimal():  # set since SLURM 23.02
        return int(environ["SLURM_JOB_END_TIME"]) or None
    if environ.get("SLURM_JOB_ID", "").isdecimal():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["squeue", "--noheader", "--jobs", environ["SLURM_JOB_ID"], "--format", "%L"]
            answer = subprocess.run(command, capture_output=True, text=True, timeout=20, env=dict(environ)).stdout
            # The first element of an array shares its id with the whole array, so there can be several lines.
            found = re.findall(r"^\s*(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)\s*$", answer, re.MULTILINE)
            left = [sum(int(n or 0) * unit for n, unit in zip(row, (86400, 3600, 60, 1), strict=True)) for row in found]
            return time.time() + min(left) if left else None
    return None
