"""Shardings, to and from the JSON of Orbax's `_sharding` file."""

from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from ckptkeeper.arrays import devices, tree
from ckptkeeper.format import grid


def describe(sharding: Sharding) -> dict[str, Any] | None:
    if isinstance(sharding, NamedSharding) and isinstance(mesh := sharding.mesh, Mesh):
        return {
            "sharding_type": "NamedSharding",
            "shape": list(mesh.devices.shape),
            "axis_names": list(mesh.axis_names),
            "axis_types": [str(kind) for kind in mesh.axis_types],
            "partition_spec": list(sharding.spec),
            "device_mesh": {"mesh": np.vectorize(lambda id: {"id": int(id)})(mesh.device_ids).tolist()},
        }
    if len(sharding.device_set) == 1:
        return {"sharding_type": "SingleDeviceSharding", "device_str": _device_name(str(*sharding.device_set))}
    return None


def recreate(saved: dict[str, Any] | None) -> Sharding | None:
    """The saved sharding, if its devices are all here."""
    try:
        return _recreate(saved) if saved else None
    except (KeyError, TypeError, ValueError, AttributeError):  # stock Orbax's file has no checksum
        return None


def _recreate(saved: dict[str, Any]) -> Sharding | None:
    if "device_str" in saved:
        found = [
            device for device in jax.local_devices() if _device_name(str(device)) == _device_name(saved["device_str"])
        ]
        return devices.sharding_on(found[0]) if found else None
    by_id = {device.id: device for device in jax.devices()}
    listed = (saved.get("device_mesh") or {}).get("mesh")
    ids = [entry["id"] for entry in np.ravel(listed)] if listed else list(by_id)
    if len(ids) != np.prod(saved["shape"]) or not by_id.keys() >= set(ids):
        return None
    if {by_id[id].process_index for id in ids} != set(range(jax.process_count())):
        return None
    kinds = tuple(AxisType[name.rpartition(".")[2]] for name in saved.get("axis_types") or ())
    mesh = Mesh(np.reshape([by_id[id] for id in ids], saved["shape"]), saved["axis_names"], axis_types=kinds or None)
    return NamedSharding(
        mesh, PartitionSpec(*(tuple(p) if isinstance(p, list) else p for p in saved["partition_spec"]))
    )


def is_concrete(sharding: Any) -> bool:
    """Tracing leaves behind shardings on abstract meshes, which name no devices."""
    return isinstance(sharding, Sharding) and isinstance(getattr(sharding, "mesh", None), Mesh | None)


def by_path(given: Any) -> dict[tree.Path, Sharding]:
    """A `shardings` argument, which is a prefix of the state's tree."""
    found = {node.path: node.value for node in tree.flatten(given)[0] if not tree.empty_kind(node.value)}
    if wrong := [value for value in found.values() if not is_concrete(value)]:
        raise TypeError(f"shardings= must hold shardings on devices, like NamedSharding(mesh, spec), not {wrong[0]!r}.")
    return found


def longest_prefix(given: dict[tree.Path, Sharding], path: tree.Path) -> tree.Path | None:
    return next((path[:end] for end in range(len(path), -1, -1) if path[:end] in given), None) if given else None


def areas(sharding: Sharding, shape: grid.Shape) -> dict[Any, grid.Region]:
    """The part of the array on each device, of every process."""
    return {device: grid.resolve(index, shape) for device, index in sharding.devices_indices_map(shape).items()}


def _device_name(name: str) -> str:
    """Every Orbax resolves a CPU device's old name; only the newer resolve its new one."""
    return name.replace("cpu:", "TFRT_CPU_")
