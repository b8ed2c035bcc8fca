"""A real job of two processes, with its run in a bucket."""

import host_job
import pytest
from support import assert_same
from test_hosts import facts, start

import ckptkeeper as ck


@pytest.mark.slow
@pytest.mark.parametrize("faulty", ["gs"], indirect=True)
def test_two_hosts_save_prune_and_resume_in_a_bucket(faulty):
    assert facts(start(2, faulty.url, "rotates")) == [{"resumed": 3, "steps": [2, 3]}] * 2
    expected = {name: host_job.values(name, 3) for name in host_job.SHAPES}
    assert_same(ck.load(faulty.url, expected, partial=True), expected)
