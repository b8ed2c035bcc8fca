"""On a disk with room for one step more than the policy keeps, a job can always save."""

import os
import shutil

import numpy as np
import pytest
from support import flip_bit, random_bits, step_folders

import ckptkeeper as ck
from ckptkeeper.run.run import Run
from ckptkeeper.storage import open_store
from ckptkeeper.storage.base import Space
from ckptkeeper.storage.local import LocalStore

STEP_BYTES = 4 * 2**20
STATE = {"w": random_bits((STEP_BYTES,), np.uint8)}


@pytest.fixture
def disk(run, monkeypatch):
    """Set `steps` to how many fit."""

    class Disk:
        steps = 3

    def space(store):
        used = sum(file.stat().st_size for file in run.rglob("c.*"))
        return Space(max(0, int((Disk.steps + 0.5) * STEP_BYTES) - used))

    monkeypatch.setattr(LocalStore, "space", space)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return Disk


def train(run, steps, keep=None):
    with ck.Keeper(run, keep=keep or ck.Keep(last=2)) as keeper:
        keeper.resume(STATE)
        for step in steps:
            keeper.save(step, STATE)
            keeper.wait()


def aside(run):
    return [one.step for one in Run(open_store(run)).aside()]


def test_the_policy_is_applied_again_but_only_by_a_save(run, disk):
    train(run, [1, 2])
    with Run(open_store(run)).reading(1):
        train(run, [3])
    with ck.Keeper(run) as keeper:
        keeper.resume(STATE)
        assert keeper.preflight(STATE).ok and step_folders(run) == [1, 2, 3]
        keeper.save(4, STATE)
    assert step_folders(run) == [3, 4]


def test_spared_steps_give_way_one_by_one_and_a_readers_last(run, disk):
    disk.steps, keep = 4, ck.Keep(last=1, best=ck.Best("loss"))
    train(run, [1, 2, 3, 4, 5], keep)
    assert step_folders(run) == [2, 3, 4, 5]
    with Run(open_store(run)).reading(2):
        train(run, [6], keep)
        assert step_folders(run) == [2, 4, 5, 6]
        disk.steps = 2
        train(run, [7], keep)
    assert step_folders(run) == [6, 7]


def test_nothing_is_given_up_for_a_save_that_cannot_fit_anyway(run, disk):
    keep = ck.Keep(last=1, best=ck.Best("loss"))
    train(run, [1, 2, 3], keep)
    with ck.Keeper(run) as keeper, pytest.raises(ck.InsufficientDisk):
        keeper.save(4, {"w": random_bits((3 * STEP_BYTES,), np.uint8)})
    assert step_folders(run) == [1, 2, 3]


@pytest.mark.parametrize("harmed", ["default/w/c.0", "ckptkeeper-step.json"])
def test_a_damaged_step_that_was_set_aside_goes_once_it_is_replaced(run, disk, harmed):
    train(run, [10, 20])
    flip_bit(run / "20" / harmed)
    disk.steps = 1
    with pytest.raises(ck.InsufficientDisk), ck.Keeper(run) as keeper:
        keeper.resume(STATE)
    with pytest.raises(ck.InsufficientDisk), ck.Keeper(run) as keeper:
        keeper.save(11, STATE)
    assert aside(run) == [20]
    disk.steps = 3
    if harmed.endswith("json"):  # file times are coarser than the clock
        os.utime(next(run.glob(f".ckptkeeper/aside/*/{harmed}")), (1, 1))
    train(run, [11, 12])
    assert step_folders(run) == [11, 12] and aside(run) == []


@pytest.mark.parametrize("held_by", ["pin", "rewind", "pinned fallback"])
def test_pins_and_rewound_steps_never_give_way(run, disk, held_by):
    train(run, [1, 2])
    with ck.Keeper(run) as keeper:
        keeper.rewind(1) if held_by == "rewind" else keeper.pin(1 if held_by == "pin" else 2)
    if held_by == "pinned fallback":
        shutil.rmtree(run / "2/default/w")
        disk.steps = 2
    with pytest.raises(ck.InsufficientDisk):
        train(run, [3, 4])
    assert sorted(step_folders(run) + aside(run)) == [1, 2, 3]
