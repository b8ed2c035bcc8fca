"""Every kind of state comes back as it was, through us and through stock Orbax."""

import collections
import tempfile

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from hypothesis import given, settings
from hypothesis import strategies as st
from orbax.checkpoint.experimental import v1
from support import DTYPES, assert_same, random_bits, sharding

import ckptkeeper as ck
from ckptkeeper.format.chunks import dtype_named

pytestmark = pytest.mark.filterwarnings("ignore:Sharding info not provided")

JAX_DTYPES = sorted(name for name in DTYPES if jax.dtypes.canonicalize_dtype(dtype_named(name)) == dtype_named(name))


def round_trip(run, state, target=None, **settings):
    with ck.Keeper(run, **settings) as keeper:
        keeper.save(1, state)
        return keeper.restore(target)


def stock_restore(run, target=None):
    with ocp.CheckpointManager(run) as manager:
        if target is None:
            return manager.restore(manager.latest_step())
        restore_args = ocp.checkpoint_utils.construct_restore_args(target)
        for args in jax.tree.leaves(restore_args):
            args.dtype = args.global_shape = None  # older Orbax cannot take those of a typed key
        return manager.restore(manager.latest_step(), args=ocp.args.PyTreeRestore(target, restore_args=restore_args))


@pytest.mark.parametrize("host_budget", [0, "auto"])
def test_every_dtype_and_odd_shape_is_bit_exact(run, small_chunks, host_budget):
    shapes = {"scalar": (), "empty": (0,), "hollow": (4, 0), "prime": (7, 53)}
    host = {f"{name}-{s}": random_bits(shape, dtype_named(name)) for name in DTYPES for s, shape in shapes.items()}
    on_device = {name: jax.device_put(array) for name, array in host.items() if array.dtype.name in JAX_DTYPES}
    state = {"numpy": host, "jax": on_device}
    restored = round_trip(run, state, host_budget=host_budget)
    assert_same(restored, state)
    assert all(isinstance(leaf, jax.Array) for leaf in restored["jax"].values())
    assert all(type(leaf) is np.ndarray for leaf in restored["numpy"].values())
    assert_same(stock_restore(run), state)


@st.composite
def arrays(draw):
    shape = tuple(draw(st.lists(st.sampled_from([0, 1, 3, 8, 13, 16]), max_size=3)))
    if draw(st.booleans()):
        array = random_bits(shape, dtype_named(draw(st.sampled_from(sorted(DTYPES)))), draw(st.integers(0, 9)))
        return array.T if draw(st.booleans()) else array
    array = random_bits(shape, dtype_named(draw(st.sampled_from(JAX_DTYPES))), draw(st.integers(0, 9)))
    axes = draw(st.permutations(["x", "y", None]))
    spec = [axis if length and length % 4 == 0 else None for axis, length in zip(axes, shape, strict=False)]
    return jax.device_put(array, sharding((2, 4), *spec) if draw(st.booleans()) else None)


TREES = st.recursive(
    arrays() | st.integers(-(2**63), 2**63 - 1) | st.floats() | st.booleans() | st.text(max_size=4) | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abé _-", min_size=1, max_size=3), inner),
    max_leaves=8,
)


@settings(max_examples=30)
@given(tree=TREES, host_budget=st.sampled_from([0, "auto"]))
def test_random_trees_round_trip(small_chunks, tree, host_budget):
    state = {"tree": tree, "anchor": np.ones(1)}
    with tempfile.TemporaryDirectory() as run:
        restored = round_trip(run, state, host_budget=host_budget)
        assert_same(restored, state)
        assert jax.tree.structure(restored) == jax.tree.structure(state)
        for before, after in zip(jax.tree.leaves(state), jax.tree.leaves(restored), strict=True):
            assert type(after) is type(before)
            assert getattr(after, "sharding", None) == getattr(before, "sharding", None)
        assert_same(ck.load(run, state), state)
        assert_same(stock_restore(run), state)


def test_the_v1_loaders_read_every_dtype_shardings_and_keys(run):
    state = {name: jax.device_put(random_bits((8, 3), dtype_named(name)), sharding((8,), "x")) for name in JAX_DTYPES}
    state |= {"key": jax.random.key(1), "host": [np.arange(3), 2, 0.5, "text"]}
    round_trip(run, state)
    assert_same(v1.load_checkpointables(run / "1")["default"], state)


class Dropped(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.dropout = nnx.Linear(4, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.linear(x))


def test_nnx_with_dropout_keys_gives_the_same_next_output(run):
    model, x = Dropped(nnx.Rngs(0)), jnp.ones((8, 4))
    model(x)
    state = nnx.split(model)
    with ck.Keeper(run) as keeper:
        keeper.save(1, state)
        restored, _ = keeper.resume(lambda: nnx.split(Dropped(nnx.Rngs(1))))
    assert_same(restored, state)
    assert_same(stock_restore(run, state), state)
    assert_same(nnx.merge(*restored)(x), model(x))


def test_linen_train_state_with_an_optax_chain_gives_the_same_next_update(run):
    model = nn.Dense(3)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.inject_hyperparams(optax.adamw)(1e-2))

    def init():
        return TrainState.create(apply_fn=model.apply, params=model.init(jax.random.key(0), jnp.ones(2)), tx=optimizer)

    update = jax.jit(lambda state: state.apply_gradients(grads=state.params))
    state = update(init())
    with ck.Keeper(run) as keeper:
        keeper.save(1, state)
        for start in (init, init(), jax.eval_shape(init)):
            assert_same(update(keeper.resume(start)[0]), update(state))
    assert_same(stock_restore(run, state), state)


def test_equinox_keeps_its_activation_functions(run):
    model = eqx.nn.MLP(2, 2, 4, 1, activation=jax.nn.relu, key=jax.random.key(0))

    def fresh():
        return eqx.nn.MLP(2, 2, 4, 1, activation=jax.nn.relu, key=jax.random.key(1))

    with ck.Keeper(run) as keeper:
        keeper.save(1, model)
        for start in (fresh, fresh()):
            assert_same(keeper.resume(start)[0](jnp.ones(2)), model(jnp.ones(2)))
    arrays = eqx.filter(model, eqx.is_array)
    assert_same(stock_restore(run, arrays), arrays)


def test_a_leaf_marked_with_an_ellipsis_is_skipped(run):
    assert round_trip(run, {"a": 1, "b": np.ones(2)}, {"a": 0, "b": ...}) == {"a": 1, "b": ...}


def test_typed_keys_keep_their_implementation_and_sharding(run):
    keys = jax.device_put(jax.random.split(jax.random.key(0), 8), sharding((8,), "x"))
    state = {"batch": keys, "rbg": jax.random.key(1, impl="rbg"), "legacy": jax.random.PRNGKey(2)}
    restored = round_trip(run, state)
    assert_same(restored, state)
    assert restored["batch"].sharding.is_equivalent_to(keys.sharding, 1)
    assert_same(ck.load(run, jax.eval_shape(lambda: state)), state)
    assert_same(stock_restore(run), state)


def test_weak_types_and_committedness_survive(run):
    mesh_array = jax.device_put(jnp.ones(8, jnp.bfloat16), sharding((8,), "x"))
    state = {
        "rate": jnp.asarray(0.5),
        "fill": jnp.full((2, 2), -0.0),
        "count": jnp.zeros((), jnp.int32),
        "w": mesh_array,
    }
    state["placed"] = jax.device_put(jnp.asarray(2.0), sharding((8,)))
    for restored in (round_trip(run, state), ck.load(run, state), ck.load(run, jax.eval_shape(lambda: state))):
        assert_same(restored, state)
        assert {k: (v.weak_type, v.committed) for k, v in restored.items()} == {
            k: (v.weak_type, v.committed) for k, v in state.items()
        }
        assert jax.jit(lambda s: s["w"] * s["rate"] + s["count"])(restored).dtype == jnp.bfloat16


def test_python_and_numpy_values_keep_their_types_through_a_traced_init(run):
    def init():
        return {"n": 3, "x": 0.1, "z": 1j, "flag": True, "name": "é\n", "wide": np.full(3, 0.1), "one": np.float16(2)}

    with ck.Keeper(run) as keeper:
        keeper.save(1, init())
        for restored in (keeper.restore(), keeper.resume(init)[0]):
            assert_same(restored, init())
            assert {k: type(v) for k, v in restored.items()} == {k: type(v) for k, v in init().items()}


def test_empty_nodes_and_integer_and_slashed_keys_round_trip(run):
    empty = collections.namedtuple("Empty", "")()
    state = {"layers": {0: np.ones(1), 10: np.zeros(1)}, "mlp/~/linear": {"w": np.ones(2)}, "e": [{}, [], (), None]}
    assert jax.tree.structure(round_trip(run, state | {"t": empty})) == jax.tree.structure(state | {"t": None})
    assert_same(stock_restore(run, state | {"t": empty}), state)


def test_a_bare_array_is_a_state(run):
    assert_same(round_trip(run, jnp.arange(5)), jnp.arange(5))
    assert_same(ck.load(run, np.zeros(5, np.int32)), np.arange(5, dtype=np.int32))


def test_big_endian_arrays_keep_their_values(run):
    assert round_trip(run, {"a": np.arange(5, dtype=">i4")})["a"].tolist() == [0, 1, 2, 3, 4]


def test_arrays_from_pmap_round_trip(run):
    state = {"a": jax.pmap(lambda x: x + 1, backend="cpu")(np.arange(24.0, dtype=np.float32).reshape(8, 3))}
    assert_same(round_trip(run, state, state), state)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, "same name on disk as 'a/b'"),
        ({"a": np.ones(1), "a/c": np.ones(1)}, "'a/c': would be stored inside 'a'"),
        ({"..": np.ones(1)}, "'..': Orbax would store it"),
        ({"/etc": np.ones(1)}, "'/etc'"),
        ({"": np.ones(1)}, "folder ''"),
        ({"_METADATA": np.ones(1)}, "'_METADATA'"),
        ({"x" * 300: np.ones(1)}, "Rename a key"),
        ({"a": {"thing": object()}}, "'a/thing': is a object"),
        ({"a": np.array(["text"])}, "'a': has the dtype <U4"),
        ({"a": jnp.zeros(2, jnp.uint4)}, "'a': has the dtype uint4"),
        ({"a": np.ma.masked_array([1], [True])}, "masked"),
        ({"a": 2**64}, "more than 64 bits"),
        ({"a": "\ud800"}, "not valid Unicode"),
        ({"a": jax.ShapeDtypeStruct((1,), np.float32)}, "has no values"),
        (ck.Items(metrics={"a": 1}), "Orbax keeps this name"),
        (ck.Items(**{"../up": 1}), "not usable as a folder"),
        (ck.Items(), "no items"),
    ],
)
def test_a_leaf_that_cannot_be_stored_is_refused_by_path_before_any_write(run, state, message):
    with ck.Keeper(run) as keeper, pytest.raises(ck.StateMismatch, match=message):
        keeper.save(1, state)
    assert sorted(path.name for path in run.iterdir()) == [".ckptkeeper", "ckptkeeper.json"]


def test_a_donated_array_is_refused(run):
    state = {"w": jnp.ones(3)}
    state["w"].delete()
    with ck.Keeper(run) as keeper, pytest.raises(ck.StateMismatch, match="'w': has been donated"):
        keeper.save(1, state)


def test_items_take_trees_json_and_files(run):
    def write_assets(folder):
        (folder / "stats").mkdir()
        (folder / "stats" / "norm.json").write_text("[1]")

    params, config = {"w": jnp.ones(3)}, {"name": "pi0", "seed": 2**100, "layers": [1, None]}
    state = ck.Items(params=params, config=config, assets=write_assets, nothing=lambda folder: None)
    with ck.Keeper(run) as keeper:
        keeper.save(1, state, metrics={"loss": jnp.float32(0.5)})
        restored, resumed = keeper.restore(), keeper.resume(lambda: state)[0]
    assert_same(restored.params, params)
    assert restored.config == resumed.config == config
    assert (restored.assets / "stats" / "norm.json").read_text() == "[1]"
    assert restored.nothing.is_dir()
    assert resumed.assets is write_assets
    assert list(ck.load(run, ck.Items(params=params))) == ["params"]
    assert_same(ck.load(run / "1" / "params"), params)

    assert_same(ocp.PyTreeCheckpointer().restore(run / "1" / "params"), params)
    assert_same(ocp.StandardCheckpointer().restore(run / "1" / "params", params), params)
    with ocp.CheckpointManager(run, options=ocp.CheckpointManagerOptions(best_fn=lambda m: m["loss"])) as manager:
        assert manager.restore(1, args=ocp.args.Composite(config=ocp.args.JsonRestore())).config == config
        assert manager.best_step() == 1


def test_stock_orbax_gives_a_bare_tree_when_there_are_metrics(run):
    with ck.Keeper(run) as keeper:
        keeper.save(1, {"w": jnp.ones(3)}, metrics={"loss": float("nan")})
    assert_same(stock_restore(run), {"w": jnp.ones(3)})
