"""`export`, and the other commands on safetensors and Flax's files."""

import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from safetensors.numpy import load_file, save_file
from support import assert_same, run_python, save_steps, state_at
from terminal import cli, refusal

import ckptkeeper as ck


def test_a_step_is_exported_with_every_option_and_without_jax(run, tmp_path):
    save_steps(run, [1, 2], lambda step: ck.Items(params=state_at(step), config={"a": 1}))
    code = """
        import sys
        from ckptkeeper.cli import main
        assert main(sys.argv[1:]) == 0 and not {"jax", "flax", "orbax"} & sys.modules.keys()
    """
    options = ["--subtree", "params", "--dtype", "float16", "--rename", "(w)", r"model.\1", "--max-shard-size", "24B"]
    output, _ = run_python(code, "export", run, 1, tmp_path / "hf/model.safetensors", *options)
    assert "2 tensors" in output and "2 shards" in " ".join(output.split())
    assert_same(ck.load(tmp_path / "hf"), {"model.w": state_at(1)["w"].astype("f2"), "step": np.array(1)})


def test_items_name_their_tensors_and_what_is_left_out_is_said(run, tmp_path):
    save_steps(run, [1], lambda step: ck.Items(params=state_at(step), config={"a": 1}))
    assert "left out: item 'config'" in cli("export", run, tmp_path / "a.safetensors").err
    assert sorted(load_file(tmp_path / "a.safetensors")) == ["params.step", "params.w"]
    assert cli("export", run / "1/params", tmp_path / "b.safetensors", "--json").json["tensors"] == 2


def test_a_stock_checkpoint_is_exported_to_a_bucket(run, bucket):
    ocp.PyTreeCheckpointer().save(run, state_at(3))
    cli("export", run, f"{bucket}/model.safetensors")
    assert_same(ck.load(bucket, state_at(0)), state_at(3))
    sharded = ["export", run, f"{bucket}/model.safetensors", "--overwrite", "--max-shard-size", "1B"]
    cli(*sharded)
    assert "would lose both" in refusal(*sharded)
    assert_same(ck.load(bucket, state_at(0)), state_at(3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out.bin"], "like 'model.safetensors'"),
        (["old.safetensors"], "--overwrite"),
        (["a.safetensors", "--overwrite"], "own source"),
        (["out.safetensors", "--dtype", "int8"], "Choose from"),
        (["out.safetensors", "--subtree", "x"], "no subtree"),
        (["out.safetensors", "--rename", "(", "x"], "not valid"),
        (["5", "out.safetensors"], "single step"),
    ],
)
def test_a_wrong_argument_writes_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name in ("a.safetensors", "old.safetensors"):
        save_file({"w": np.ones(2)}, name)
    assert message in refusal("export", "a.safetensors", *arguments)
    assert len(list(tmp_path.iterdir())) == 2


def test_inspect_preflight_and_verify_read_safetensors_and_flax_files(run, tmp_path):
    ck.save(tmp_path / "hf/model.safetensors", {"w": state_at(1)["w"]})
    run.mkdir()
    (run / "checkpoint_7").write_bytes(serialization.to_bytes({"w": state_at(7)["w"]}))
    for path in (tmp_path / "hf", tmp_path / "hf/model.safetensors", run / "checkpoint_7"):
        assert "w float32 [3,4]" in cli("inspect", path).words
        assert cli("preflight", path, "--json").json["bytes"] == 48
        assert "readable" in cli("verify", path).out
    assert "Resumes from checkpoint_7" in cli("inspect", run).words and "readable" in cli("verify", run).out
    cli("export", run, 7, tmp_path / "flax.safetensors")
    assert load_file(tmp_path / "flax.safetensors")["w"][0, 0] == 7
