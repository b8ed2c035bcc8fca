"""Shardings: to and from the JSON of Orbax's `_sharding` file, and from traced functions and arguments."""

from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from ckptkeeper.arrays import devices, tree
from ckptkeeper.format import grid

Saved = dict[str, Any]
"""A sharding as it is stored. `memory_kind` and `reduced` are our own keys, which Orbax passes over."""

_UNREADABLE = (KeyError, TypeError, ValueError, AttributeError)  # stock Orbax's file has no checksum


def describe(sharding: Sharding) -> Saved | None:
    """None for the kinds of sharding that Orbax does not store."""
    saved: Saved
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
        mesh, spec = sharding.mesh, sharding.spec
        saved = {
            "sharding_type": "NamedSharding",
            "shape": list(mesh.devices.shape),
            "axis_names": list(mesh.axis_names),
            "axis_types": [str(kind) for kind in mesh.axis_types],
            "partition_spec": list(getattr(spec, "partitions", spec)),
            "device_mesh": {"mesh": np.vectorize(lambda id: {"id": int(id)})(mesh.device_ids).tolist()},
        }
        if getattr(spec, "reduced", None):
            saved["reduced"] = sorted(spec.reduced)
    elif len(sharding.device_set) == 1:
        saved = {"sharding_type": "SingleDeviceSharding", "device_str": _device_name(str(*sharding.device_set))}
    else:
        return None
    if sharding.memory_kind not in (None, _default_memory(sharding)):
        saved["memory_kind"] = sharding.memory_kind
    return saved


def recreate(saved: Saved | None) -> Sharding | None:
    """The saved sharding, if its devices are all here."""
    if not saved:
        return None
    try:
        if "device_str" in saved:
            by_name = {_device_name(str(device)): device for device in jax.local_devices()}
            sharding = devices.sharding_on(by_name[_device_name(saved["device_str"])])
        else:
            mesh = _saved_mesh(saved)
            sharding = NamedSharding(mesh, _saved_spec(saved)) if mesh else None
        return sharding and _in_memory(sharding, saved.get("memory_kind"))
    except _UNREADABLE:
        return None


def current_mesh() -> Mesh | None:
    """The mesh that `jax.set_mesh` has set, if any."""
    if not jax.sharding.get_abstract_mesh().axis_names:
        return None
    if not hasattr(jax.sharding, "get_mesh"):  # older JAX has no public way to ask
        from jax._src.mesh import get_concrete_mesh

        return get_concrete_mesh()
    try:
        mesh = jax.sharding.get_mesh()
    except ValueError:  # inside a trace
        return None
    return None if mesh.empty else mesh


def on_mesh(mesh: Mesh, asked: Any, saved: Saved | None) -> Sharding | None:
    """The spec of `asked`, a sharding on an abstract mesh, on the devices of `mesh`. Without one, the saved spec."""
    saved = saved or {}
    if isinstance(asked, NamedSharding) and asked.mesh.axis_names == mesh.axis_names:
        return _in_memory(NamedSharding(mesh, asked.spec), asked.memory_kind or saved.get("memory_kind"))
    if "partition_spec" not in saved:
        return None
    try:
        return _in_memory(NamedSharding(mesh, _saved_spec(saved)), saved.get("memory_kind"))
    except _UNREADABLE:  # it names axes that this mesh lacks
        return NamedSharding(mesh, PartitionSpec())


def of_outputs(jaxpr: Any) -> list[Sharding | None]:
    """The sharding that a traced function asks for each of its results, where it asks for one.

    With explicit axes that is part of the result's type. Otherwise it is a parameter of the operation that made the
    result. JAX does not promise the parameters' names; if they change, the results are placed as they were saved.
    """
    asked: dict[int, Any] = {}
    results = set(map(id, jaxpr.outvars))
    for equation in jaxpr.eqns:
        outputs, name, parameters = list(map(id, equation.outvars)), equation.primitive.name, equation.params
        if results.isdisjoint(outputs):
            continue
        found = []
        if name == "device_put":
            found = parameters.get("devices", [])
        elif name == "sharding_constraint":
            found = [parameters.get("sharding")]
        elif name in ("jit", "pjit") and {"jaxpr", "out_shardings"} <= parameters.keys():
            inner = of_outputs(getattr(parameters["jaxpr"], "jaxpr", parameters["jaxpr"]))
            outer = parameters["out_shardings"]
            found = [one if isinstance(one, Sharding) else other for one, other in zip(outer, inner, strict=False)]
        asked |= {output: one for output, one in zip(outputs, found, strict=False) if isinstance(one, Sharding)}
    return [asked.get(id(result)) or _explicit_sharding(result.aval) for result in jaxpr.outvars]


def is_concrete(sharding: Any) -> bool:
    """Whether it names devices. Tracing leaves behind shardings on abstract meshes, which do not."""
    return isinstance(sharding, Sharding) and isinstance(getattr(sharding, "mesh", None), Mesh | None)


def is_unreduced(sharding: Any) -> bool:
    return bool(getattr(getattr(sharding, "spec", None), "unreduced", None))


def divides(sharding: Sharding, shape: grid.Shape) -> bool:
    try:
        sharding.shard_shape(shape)
    except (ValueError, IndexError, AssertionError):
        return False
    return True


def in_default_memory(sharding: Sharding) -> Sharding:
    return _in_memory(sharding, _default_memory(sharding))


def by_path(given: Any) -> dict[tree.Path, Sharding]:
    """A `shardings` argument, which is a prefix of the state's tree."""
    found = {node.path: node.value for node in tree.flatten(given)[0] if not tree.empty_kind(node.value)}
    if wrong := [value for value in found.values() if not is_concrete(value)]:
        raise TypeError(f"shardings= must hold shardings on devices, like NamedSharding(mesh, spec), not {wrong[0]!r}.")
    return found


def longest_prefix(given: dict[tree.Path, Sharding], path: tree.Path) -> tree.Path | None:
    """The entry of `by_path` that applies to the leaf at `path`."""
    for end in range(len(path), -1, -1) if given else ():
        if path[:end] in given:
            return path[:end]
    return None


def areas(sharding: Sharding, shape: grid.Shape) -> dict[Any, grid.Region]:
    """The part of the array on each device, of every process."""
    return {device: grid.resolve(index, shape) for device, index in sharding.devices_indices_map(shape).items()}


def _device_name(name: str) -> str:
    """Every Orbax resolves a CPU device's old name; only the newer resolve its new one."""
    return name.replace("cpu:", "TFRT_CPU_")


def _saved_mesh(saved: Saved) -> Mesh | None:
    by_id = {device.id: device for device in jax.devices()}
    listed = (saved.get("device_mesh") or {}).get("mesh")
    ids = [entry["id"] for entry in np.ravel(listed)] if listed else list(by_id)
    if len(ids) != np.prod(saved["shape"]) or not by_id.keys() >= set(ids):
        return None
    if {by_id[id].process_index for id in ids} != set(range(jax.process_count())):
        return None
    kinds = tuple(AxisType[name.rpartition(".")[2]] for name in saved.get("axis_types") or ())
    return Mesh(np.reshape([by_id[id] for id in ids], saved["shape"]), saved["axis_names"], axis_types=kinds or None)


def _saved_spec(saved: Saved) -> PartitionSpec:
    axes = (tuple(names) if isinstance(names, list) else names for names in saved["partition_spec"])
    return PartitionSpec(*axes, reduced=set(saved["reduced"])) if "reduced" in saved else PartitionSpec(*axes)


def _in_memory(sharding: Sharding, kind: str | None) -> Sharding:
    """Moves it to that kind of memory, if its devices have any."""
    available = [memory.kind for memory in _local_device(sharding).addressable_memories()]
    if kind is None or kind == sharding.memory_kind or kind not in available:
        return sharding
    return sharding.with_memory_kind(kind)


def _default_memory(sharding: Sharding) -> str:
    return _local_device(sharding).default_memory().kind


def _local_device(sharding: Sharding) -> devices.Device:
    return next(iter(sharding.addressable_devices), None) or jax.local_devices()[0]


def _explicit_sharding(aval: Any) -> Sharding | None:
    sharding = getattr(aval, "sharding", None)
    is_explicit = isinstance(sharding, NamedSharding) and AxisType.Explicit in (sharding.mesh.axis_types or ())
    return sharding if is_explicit else None
