"""Errors and warnings of a restore say what is true, and give advice that applies."""

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from support import save_steps, state_at, step_folders

import ckptkeeper as ck
from ckptkeeper.cli import main

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n"


@pytest.mark.parametrize(
    ("target", "options", "advised"),
    [
        ({"w": jnp.ones(2, jnp.int32)}, {}, {"cast=True"}),
        ({"w": jnp.ones(2), "new": 1}, {}, {"partial=True"}),
        ({"w": jnp.ones(3)}, {}, {"No option changes a shape"}),
        ({"w": jnp.ones(3, jnp.int32), "new": 1}, {"cast": True, "partial": True}, {"No option changes a shape"}),
        ({"w": "text"}, {}, set()),
    ],
)
def test_a_mismatch_advises_only_what_would_help(run, target, options, advised):
    save_steps(run, [1], lambda _: {"w": jnp.ones(2)})
    with pytest.raises(ck.StateMismatch) as caught:
        ck.load(run, target, **options)
    assert {one for one in ("cast=True", "partial=True", "No option changes a shape") if one in str(caught.value)} == (
        advised
    )


def test_a_partial_load_after_a_rename_counts_and_names_what_it_missed(run, caplog):
    save_steps(run, [1], lambda _: {"head": np.ones(1), "layers": [np.ones(1)] * 30})
    ck.load(run, {"head": np.zeros(1)}, partial=True)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    ck.load(run, {"head": np.zeros(1), "blocks": [np.zeros(1)] * 30}, partial=True)
    (warning,) = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert "Arrays read: 1." in warning and "30 ('blocks/0', " in warning and "not used: 30 ('layers/0', " in warning


@pytest.mark.parametrize(
    ("name", "what"),
    [("model.pt", "PyTorch"), ("model.npz", "NumPy"), ("state.pkl", "pickle")],
)
def test_a_file_in_another_format_is_named(tmp_path, name, what):
    (tmp_path / name).write_bytes(b"PK")
    for path in (tmp_path / name, tmp_path):
        with pytest.raises(ck.CheckpointError, match=what):
            ck.load(path)


@pytest.mark.parametrize("file", ["default/w/c.0.0", "ckptkeeper-step.json", "ckptkeeper-contents.json"])
def test_git_lfs_pointers_are_not_damage_and_cause_no_fallback(run, file, capsys):
    save_steps(run, [1, 2])
    (run / "2" / file).write_text(LFS_POINTER)
    for path in (run, run / "2"):
        with pytest.raises(ck.StorageError, match=r"Git LFS pointer.*git lfs pull"):
            ck.load(path)
    with ck.Keeper(run) as keeper, pytest.raises(ck.StorageError, match="Git LFS pointer"):
        keeper.resume(state_at(0))
    assert step_folders(run) == [1, 2] and main(["verify", str(run)]) != 0
    output = " ".join(capsys.readouterr().out.split())
    assert "git lfs pull" in output and "DAMAGED" not in output


def test_git_lfs_pointers_in_a_stock_checkpoint_are_named(tmp_path):
    ocp.PyTreeCheckpointer().save(tmp_path / "item", {"w": np.ones(2000)})
    for pattern in ("**/d/*", "_METADATA"):
        for file in (tmp_path / "item").glob(pattern):
            file.write_text(LFS_POINTER)
        with pytest.raises(ck.StorageError, match="Git LFS pointer"):
            ck.load(tmp_path / "item")
