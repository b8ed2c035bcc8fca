"""A run that a group shares stays usable by all, whatever one member's umask is."""

import os
import stat

import pytest
from support import save_steps, state_at

import ckptkeeper as ck
from ckptkeeper.run.run import Run
from ckptkeeper.storage import open_store


@pytest.fixture(autouse=True)
def private_umask():
    before = os.umask(0o077)
    yield
    os.umask(before)


def modes(run):
    return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode) & 0o777) for path in run.rglob("*")}


@pytest.mark.parametrize(
    ("root", "folders", "files"),
    [(0o2770, 0o770, 0o660), (0o775, 0o775, 0o664), (0o755, 0o700, 0o600), (0o1777, 0o700, 0o600)],
)
def test_files_take_their_modes_from_a_shared_run_and_otherwise_from_the_umask(run, small_chunks, root, folders, files):
    run.mkdir()
    run.chmod(root)
    state = {"frozen": state_at(0)["w"].repeat(20)}
    with ck.Keeper(run, keep=ck.Keep(last=3), link_unchanged=True) as keeper:
        for step in range(1, 5):
            keeper.save(step, state)
        keeper.pin(3, "good")
        keeper.record(3, {"loss": 1})
        keeper.rewind(3)
        with Run(open_store(run)).reading(3):
            assert modes(run) == {(True, folders), (False, files)}


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second group to give files to")
def test_files_take_the_group_of_a_shared_run_without_the_setgid_bit(run):
    run.mkdir()
    run.chmod(0o770)
    os.chown(run, -1, 54321)
    save_steps(run, [1])
    assert {path.stat().st_gid for path in run.rglob("*")} == {54321}
