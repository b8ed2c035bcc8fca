"""A restored array goes where the target asks: on the current mesh, and in the right kind of memory."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_same, save_steps, sharding

import ckptkeeper as ck

VALUES = np.arange(64, dtype=np.float32).reshape(8, 8)
set_mesh = getattr(jax, "set_mesh", None) or jax.sharding.use_mesh
needs_new_jax = pytest.mark.skipif(not hasattr(jax, "set_mesh"), reason="this JAX lacks the feature")


def mesh_of(shape, kind):
    return Mesh(np.reshape(jax.devices("cpu"), shape), ("x", "y"), axis_types=(kind, kind))


def save(run, state):
    save_steps(run, [1], lambda _: state)


def resume(run, init, **options):
    with ck.Keeper(run) as keeper:
        return keeper.resume(init, **options)[0]


@pytest.mark.parametrize("kind", [AxisType.Auto, pytest.param(AxisType.Explicit, marks=needs_new_jax)])
def test_resume_on_a_new_mesh_shape_places_leaves_as_init_does(run, kind):
    def init():
        place = jax.lax.with_sharding_constraint if kind == AxisType.Auto else jax.reshard
        return {"w": place(jnp.zeros((8, 8)), P(None, "x")), "b": jnp.zeros(8), "count": 0}

    with set_mesh(old := mesh_of((2, 4), kind)):
        replicated = jax.device_put({"b": VALUES[0], "count": np.int32(3)}, NamedSharding(old, P()))
        save(run, state := {"w": jax.device_put(VALUES, NamedSharding(old, P("y"))), **replicated})
    with set_mesh(mesh := mesh_of((4, 2), kind)):
        for start in (init, jax.jit(init)):
            resumed = resume(run, start)
            assert_same(resumed, state)
            assert resumed["w"].sharding == NamedSharding(mesh, P(None, "x"))
            assert resumed["b"].sharding.mesh == resumed["count"].sharding.mesh == mesh


@needs_new_jax
def test_abstract_targets_from_jax_and_nnx_are_placed_on_the_current_mesh(run):
    def model():
        init = nnx.with_partitioning(nnx.initializers.zeros, (None, "x"))
        return nnx.Linear(8, 8, use_bias=False, kernel_init=init, rngs=nnx.Rngs(0))

    save(run, {"kernel": {"value": jax.device_put(VALUES, sharding((8,), "x"))}, "host": VALUES})
    with set_mesh(mesh := mesh_of((4, 2), AxisType.Explicit)):
        target = jax.eval_shape(lambda: jnp.zeros((8, 8), out_sharding=P(None, "x")))
        for subtree in ("kernel/value", "host"):
            assert ck.load(run, target, subtree=subtree).sharding == NamedSharding(mesh, P(None, "x"))
    with set_mesh(mesh := mesh_of((4, 2), AxisType.Auto)):
        (kernel,) = jax.tree.leaves(ck.load(run, nnx.state(nnx.eval_shape(model)), partial=True))
        assert kernel.sharding == NamedSharding(mesh, P(None, "x"))
    assert_same(kernel, VALUES)


def test_a_traced_init_keeps_the_shardings_that_it_asks_for(run):
    def init():
        return {name: jax.device_put(jnp.zeros((8, 8)), sharding((4,), None, "x")) for name in ("w", "new")}

    save(run, {"w": jax.device_put(VALUES, sharding((8,), "x"))})
    assert {leaf.sharding for leaf in resume(run, init, partial=True).values()} == {sharding((4,), None, "x")}


@needs_new_jax
@pytest.mark.filterwarnings("ignore:Sharding info not provided")
def test_pinned_host_leaves_stay_in_pinned_host_memory(run, small_chunks):
    pinned = sharding((8,), "x").with_memory_kind("pinned_host")
    state = {"large": jax.device_put(np.ones(800, "f4"), pinned), "small": jax.device_put(np.ones(8, "f4"), pinned)}
    save(run, state)
    for restored in (ck.load(run), resume(run, lambda: {"large": jnp.zeros(800), "small": jnp.zeros(8)})):
        assert_same(restored, state)
        assert {leaf.sharding for leaf in restored.values()} == {pinned}
    assert_same(ocp.PyTreeCheckpointer().restore(run / "1" / "default"), state)


@needs_new_jax
def test_a_reduced_spec_round_trips_and_an_unreduced_one_is_refused_by_path(run):
    with set_mesh(mesh_of((4, 2), AxisType.Explicit)), ck.Keeper(run) as keeper:
        state = {"w": jax.device_put(VALUES, P("x", None, reduced={"y"}))}
        keeper.save(1, state)
        for restored in (keeper.restore(), keeper.restore(state), keeper.restore(jax.eval_shape(lambda: state))):
            assert_same(restored, state)
            assert restored["w"].sharding == state["w"].sharding
        left, right = jax.device_put(VALUES, P(None, "y")), jax.device_put(VALUES, P("y", None))
        partial_sums = {"w": jnp.dot(left, right, out_sharding=P(None, None, unreduced={"y"}))}
        with pytest.raises(ck.StateMismatch, match="'w': is unreduced"):
            keeper.save(2, partial_sums)
        with pytest.raises(ck.StateMismatch, match="'w': has an unreduced sharding"):
            keeper.restore(partial_sums)
