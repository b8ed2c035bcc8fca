"""Our reading of an OCDBT index, against databases that tensorstore writes."""

import random

import pytest
import tensorstore as ts
from support import flip_bit

import ckptkeeper as ck
from ckptkeeper.format.foreign.index import read_index
from ckptkeeper.storage import open_store

CONTEXT = ts.Context()


def database(folder, **config):
    spec = {"driver": "ocdbt", "base": f"file://{folder}/", "config": config}
    return ts.KvStore.open(spec, context=CONTEXT).result()


def values_in(folder):
    return {key: value.read() for key, value in read_index(open_store(folder), "").items()}


@pytest.mark.parametrize("seed", range(8))
def test_any_database_reads_as_tensorstore_reads_it(tmp_path, seed):
    rng = random.Random(seed)
    config = {
        "max_decoded_node_bytes": rng.choice([60, 300, 10**8]),
        "max_inline_value_bytes": rng.choice([0, 20]),
        "compression": rng.choice([None, {"id": "zstd"}]),
        "manifest_kind": rng.choice(["single", "numbered"]),
        "version_tree_arity_log2": 1,
    }
    part, whole = database(tmp_path / "process_0", **config), database(tmp_path, **config)
    for target in (part, whole, part, whole):
        with ts.Transaction(atomic=True) as batch:
            for _ in range(25):
                key = "".join(rng.choices(["layer.", "é", "0/", "1"], k=rng.randint(1, 5)))
                target.with_transaction(batch)[key] = rng.randbytes(rng.randint(0, 40))
    whole.delete_range(ts.KvStore.KeyRange("0", "1")).result()
    with ts.Transaction(atomic=True) as batch:  # as Orbax merges its processes' databases, leaving values in place
        part.experimental_copy_range_to((whole / "part/").with_transaction(batch)).result()
    assert values_in(tmp_path) == {key.decode(): whole[key] for key in whole.list().result()}


def test_an_emptied_database_has_no_keys(tmp_path):
    (one := database(tmp_path))["a"] = b"1"
    del one["a"]
    assert values_in(tmp_path) == {}


@pytest.mark.parametrize("pattern", ["manifest.ocdbt", "d/*"])
def test_a_flipped_bit_is_damage(tmp_path, pattern):
    database(tmp_path)["a"] = b"1"
    flip_bit(next(tmp_path.glob(pattern)))
    with pytest.raises(ck.DamagedCheckpoint, match="wrong checksum"):
        values_in(tmp_path)
