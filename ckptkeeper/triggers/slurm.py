"""When SLURM will end this job."""

import os
import re
import subprocess
import time
from collections.abc import Mapping


def job_end_time(environ: Mapping[str, str] = os.environ) -> float | None:
    """The job's end, in seconds since the epoch. None outside SLURM, and for a job without a time limit."""
    if environ.get("SLURM_JOB_END_TIME", "").isdecimal():  # set since SLURM 23.02
        return int(environ["SLURM_JOB_END_TIME"]) or None
    job = environ.get("SLURM_JOB_ID", "")
    if not job.isdecimal():
        return None
    command = ["squeue", "--noheader", "--jobs", job, "--format", "%A %L"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=20, env=dict(environ)).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    # One element of an array shares its id with the whole array, whose other elements are listed too.
    time_left = re.search(rf"^\s*{job} +(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)\s*$", answer, re.MULTILINE)
    if not time_left:
        return None
    days, hours, minutes, seconds = map(int, time_left.groups("0"))
    return time.time() + ((days * 24 + hours) * 60 + minutes) * 60 + seconds
