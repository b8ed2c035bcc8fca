"""`scratch` under the stand-ins, for a trainer that knows nothing of it."""

import numpy as np
import orbax.checkpoint as ocp
import pytest
from support import assert_same, random_bits, run_python

import ckptkeeper.orbax

STATE = {"w": random_bits((2**18,), "uint32"), "step": 1}
TRAINER = """
import sys, numpy as np, orbax.checkpoint as ocp
manager = ocp.CheckpointManager(sys.argv[1])
step = manager.latest_step() or 0
w = manager.restore(step)["w"] if step else np.arange(2**18)
manager.save(step + 1, args=ocp.args.StandardSave({"w": w + 1}))
print(w[-1])
"""


def spoil_chunks(step):
    """From now on, only the copies in scratch can give the arrays."""
    chunks = list(step.glob("*/w/c*"))
    assert chunks
    for chunk in chunks:
        chunk.write_bytes(bytes(chunk.stat().st_size))


def test_a_restarted_manager_and_a_read_by_path_use_scratch(run, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPTKEEPER_SCRATCH", str(tmp_path / "local"))
    with ckptkeeper.orbax.install():
        with ocp.CheckpointManager(run) as manager:
            manager.save(1, args=ocp.args.StandardSave(STATE))
        spoil_chunks(run / "1")
        assert_same(ocp.CheckpointManager(run).restore(None, args=ocp.args.StandardRestore(STATE)), STATE)
        assert_same(ocp.PyTreeCheckpointer().restore(run / "1/default"), STATE)
        if hasattr(getattr(ocp, "v1", None), "save"):
            assert_same(ocp.v1.training.Checkpointer(run).load(checkpointable_name="default"), STATE)
            assert_same(ocp.v1.load(run / "1"), STATE)
        # The folder that holds this checkpoint holds scratch too, and is no run.
        ocp.PyTreeCheckpointer().save(tmp_path / "final", STATE)
        assert_same(ocp.PyTreeCheckpointer().restore(tmp_path / "final"), STATE)


def test_one_shot_saves_take_the_settings(tmp_path):
    zeros = {"w": np.zeros(2**20, np.float32)}
    for compression in ("none", "max"):
        ckptkeeper.orbax.PyTreeCheckpointer(compression=compression).save(tmp_path / compression, zeros)
        size = sum(chunk.stat().st_size for chunk in (tmp_path / compression).glob("w/c*"))
        assert (size >= zeros["w"].nbytes) == (compression == "none")


@pytest.mark.slow
def test_run_takes_scratch_from_a_flag_and_from_a_file(run, tmp_path):
    trainer, config, scratch = tmp_path / "train.py", tmp_path / "keeper.toml", tmp_path / "local"
    trainer.write_text(TRAINER)
    config.write_text(f'scratch = "{scratch}"\nscratch_budget = "1GB"')
    command = "import sys; from ckptkeeper.cli import main; sys.exit(main())"
    run_python(command, "run", "--scratch", scratch, "--scratch-budget", "1GB", trainer, run)
    spoil_chunks(run / "1")
    assert int(run_python(command, "run", "--config", config, trainer, run)[0]) == 2**18
