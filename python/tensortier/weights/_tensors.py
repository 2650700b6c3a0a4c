"""Describes the tensors of a state dict: which part of which tensor each one is."""

import contextlib
import re
import sys
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tensortier._errors import ArgumentError

Slices: TypeAlias = Mapping[str, slice | tuple[slice, ...]]
Region: TypeAlias = list[tuple[int, int]]


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """One tensor of a version.

    Attributes:
        dtype: The name of its dtype, such as "bfloat16".
        shape: Its whole shape, however it was sharded.
        tied_to: The name under which its bytes are stored, if it is tied to another tensor.
    """

    dtype: str
    shape: tuple[int, ...]
    tied_to: str | None


class Description(NamedTuple):
    """What the native module needs to know about one tensor's bytes."""

    names: list[str]
    dtype: str
    shape: tuple[int, ...]
    region: Region


def dtensor_of(tensor: object) -> Any:
    """Return the tensor if it is a DTensor. If that module is not imported, there are none."""
    module = sys.modules.get("torch.distributed.tensor")
    return tensor if module is not None and isinstance(tensor, module.DTensor) else None


def describe(
    state_dict: Mapping[str, Any],
    slices: Slices | None,
    shapes: Mapping[str, tuple[int, ...]],
    *,
    replicas: bool,
) -> tuple[list[Description], list[Any]]:
    """Return a description and an array for each distinct tensor. Tied tensors share one.

    `shapes` has the whole shape of each name in `slices`. Without `replicas`, a DTensor's shard is
    left out on every rank but the first that has it.
    """
    if not isinstance(state_dict, Mapping):
        raise ArgumentError(f"expected a dict of tensors, not {type(state_dict).__name__}")
    if not isinstance(slices, Mapping | None):
        raise ArgumentError(f"slices must be a dict by name, not {type(slices).__name__}")
    for name in slices or {}:
        if name not in state_dict:
            raise ArgumentError(f"slices has {name!r}, which is not among the tensors")
    distinct: dict[Hashable, tuple[Description, Any]] = {}
    for name, tensor in state_dict.items():
        if not isinstance(name, str):
            raise ArgumentError(f"a tensor's name must be a str, not {name!r}")
        try:
            cuts = (slices or {}).get(name)
            placed = _place(tensor, cuts, shapes.get(name), replicas)
        except ArgumentError as error:
            raise ArgumentError(f"tensor {name!r}: {error}") from None
        if placed is not None:
            array, shape, region = placed
            dtype = str(array.dtype).removeprefix("torch.")
            identity = (_memory(array) or name, dtype, shape, tuple(region))
            description = Description([], dtype, shape, region)
            distinct.setdefault(identity, (description, array))[0].names.append(name)
    return [it[0] for it in distinct.values()], [it[1] for it in distinct.values()]


@contextlib.contextmanager
def naming(descriptions: list[Description]) -> Iterator[None]:
    """Put a tensor's name in an error of the native module, which knows only its index."""
    try:
        yield
    except ArgumentError as error:
        if not (found := re.match(r"tensor at index (\d+)(.*)", str(error), re.DOTALL)):
            raise
        raise ArgumentError(f"tensor {descriptions[int(found[1])].names[0]!r}{found[2]}") from None


def _place(
    tensor: Any, cuts: object, whole: tuple[int, ...] | None, replicas: bool
) -> tuple[Any, tuple[int, ...], Region] | None:
    """Return the local array, the whole tensor's shape, and the region that the array covers."""
    if not (hasattr(tensor, "dtype") and hasattr(tensor, "shape")):
        raise ArgumentError(f"expected a tensor or an array, not {type(tensor).__name__}")
    array, shape = tensor, tuple(tensor.shape)
    if dtensor_of(tensor) is not None:
        if cuts is not None:
            raise ArgumentError("a DTensor names its own slices")
        region = _shard_of(tensor, replicas)
        if region is None:
            return None
        array = tensor.detach().to_local()
    elif cuts is None:
        return array, shape, [(0, size) for size in shape]
    elif whole is None:
        raise ArgumentError("it has slices, but its whole shape is not known")
    else:
        shape, region = whole, _resolve(cuts, whole)
    sizes = tuple(end - start for start, end in region)
    # torch gives an empty shard a shape of its own choice.
    if tuple(array.shape) != sizes and not (0 in sizes and 0 in array.shape):
        raise ArgumentError(f"its shape is {tuple(array.shape)}, and its slices select {sizes}")
    return array, shape, region


def _resolve(cuts: object, shape: tuple[int, ...]) -> Region:
    """Return what indexing a tensor of this shape with `cuts` selects."""
    each = cuts if isinstance(cuts, tuple | list) else (cuts,)
    if len(each) > len(shape):
        raise ArgumentError(f"{len(each)} slices are too many for its shape {shape}")
    region = []
    for cut, size in zip([*each, *[slice(None)] * len(shape)], shape, strict=False):
        try:
            start, end, step = slice.indices(cut, size)
        except (TypeError, ValueError):
            raise ArgumentError(f"expected a slice of integers, not {cut!r}") from None
        if step != 1:
            raise ArgumentError(f"a slice's step must be 1, not {step}")
        region.append((start, max(start, end)))
    return region


def _shard_of(tensor: Any, replicas: bool) -> Region | None:
    """Return the region of this rank's shard, or `None` if it has none to speak for."""
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return None
    region = [(0, size) for size in tensor.shape]
    cuts = []
    for axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            if coordinate[axis] > 0 and not replicas:
                return None
        elif hasattr(placement, "dim"):
            cuts.append((axis, placement))
        else:
            raise ArgumentError(f"its placement {placement} is not a shard or a replica")
    for axis, placement in _in_order_of_cutting(cuts, mesh):
        start, end = region[placement.dim]
        # The shards are those of `torch.chunk`, so the last ones may be short or empty.
        size = -(-(end - start) // mesh.size(axis))
        first = min(start + coordinate[axis] * size, end)
        region[placement.dim] = (first, min(first + size, end))
    return region


def _in_order_of_cutting(cuts: list[tuple[int, Any]], mesh: Any) -> list[tuple[int, Any]]:
    """Return the mesh's axes with their placements, from the outermost cut to the innermost.

    FSDP over tensor parallelism uses a strided shard, which cuts after the later axes have.
    """
    ordered: list[tuple[int, Any]] = []
    for axis, placement in reversed(cuts):
        factor = getattr(placement, "split_factor", 1)
        position = 0
        while factor > 1 and position < len(ordered):
            earlier_axis, earlier = ordered[position]
            factor /= mesh.size(earlier_axis) if earlier.dim == placement.dim else 1
            position += 1
        if factor != 1:
            raise ArgumentError(f"its placement {placement} does not give a rank one block")
        ordered.insert(position, (axis, placement))
    return ordered


def _memory(array: Any) -> Hashable:
    """Return what two names of one tensor have in common, or `None` if that is not known."""
    if hasattr(array, "data_ptr"):
        is_plain = not (array.is_meta or array.is_sparse or array.is_conj() or array.is_neg())
        address = array.data_ptr() if is_plain else 0
        return (address, array.get_device(), array.stride()) if address else None
    interface = getattr(array, "__array_interface__", None)
    return (interface["data"][0], interface["strides"]) if interface and array.size else None
