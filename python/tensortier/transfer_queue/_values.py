"""Encodes a field's values for the store, and combines them into TransferQueue's batch forms."""

import io
import itertools
import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle
import torch
from tensordict import NonTensorStack, TensorDict, lazy_stack

from tensortier._devices import wait_for_devices
from tensortier._memory import dtype_named, is_dense, tensor_of
from tensortier._types import Stat

PLAIN_TYPES = {str, bytes, int, float, bool, type(None)}


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        wait_for_devices([value])
        # Pickling a view would include its whole storage, such as the rest of a row's batch.
        if is_dense(value) and value.untyped_storage().nbytes() > value.nbytes:
            return value.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return super().reducer_override(value)


def encode(value: Any) -> Any:
    """Return a dense tensor unchanged, and a pickle of anything else."""
    if is_dense(value):
        return value
    if type(value) in PLAIN_TYPES:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def allocate_batch(
    stats: Sequence[Stat | None], device: torch.device
) -> tuple[torch.Tensor, Sequence[torch.Tensor]] | None:
    """Allocate one tensor for all these values, and return it with a view for each value.

    Return `None` unless all are tensors of one dtype that differ at most in their first dimension.
    """
    typed = [(stat.dtype, stat.shape) for stat in stats if stat and stat.shape is not None]
    kinds = {(name, shape[1:], bool(shape)) for name, shape in typed}
    if len(typed) < len(stats) or len(kinds) != 1:
        return None
    [(name, trailing, has_length)] = kinds
    if (dtype := dtype_named(name)) is None:
        return None
    memory = torch.empty(sum(stat.size for stat in stats if stat), dtype=torch.uint8, device=device)
    if not has_length:
        scalars = tensor_of(memory, dtype, (len(stats),))
        return scalars, scalars.unbind()
    lengths = [shape[0] for _, shape in typed]
    values = tensor_of(memory, dtype, (sum(lengths), *trailing))
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], device=device)
    batch = torch.nested.nested_tensor_from_jagged(
        values, offsets, min_seqlen=min(lengths), max_seqlen=max(lengths)
    )
    return batch, values.split(lengths)


def stack_rows(rows: list[Any]) -> Any:
    """Combine one field's values in the form that TransferQueue's own backends return."""
    if all(isinstance(row, TensorDict) for row in rows):
        return lazy_stack(rows)
    if all(map(is_dense, rows)) and len({(row.dtype, row.dim()) for row in rows}) == 1:
        if rows[0].dim() == 0:
            return torch.stack(rows)
        sizes_by_dimension = zip(*(row.shape for row in rows), strict=True)
        ragged_dimensions = sum(len(set(sizes)) > 1 for sizes in sizes_by_dimension)
        layout = torch.jagged if ragged_dimensions <= 1 else torch.strided
        return torch.nested.as_nested_tensor(rows, layout=layout)
    return NonTensorStack(*rows)
