"""Runs a model's `load_weights` on tensors without bytes, to see what it would read and write.

Only that method knows how a checkpoint's names and shapes map to a rank's fused and split layers.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.model_loader.reload import layerwise
from vllm.model_executor.model_loader.reload.utils import get_layer_tensors, get_tensor_load_numel

from tensortier._errors import ArgumentError
from tensortier.vllm._reloading import checkpoint_form
from tensortier.weights import TensorInfo

COPY = torch.ops.aten.copy_.default
FILLS = (torch.ops.aten.fill_.Scalar, torch.ops.aten.fill_.Tensor, torch.ops.aten.zero_.default)


class Read(NamedTuple):
    """The smallest block of a tensor that has all that a rank reads of it."""

    shape: tuple[int, ...]
    slices: tuple[slice, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Read":
        return cls(shape, tuple(slice(0, size) for size in shape))

    def joined(self, other: "Read") -> "Read":
        pairs = zip(self.slices, other.slices, strict=True)
        slices = (slice(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs)
        return Read(self.shape, tuple(slices))

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(each.stop - each.start for each in self.slices)


def empty_like(info: TensorInfo, device: str, shape: Sequence[int] | None = None) -> torch.Tensor:
    """Return an uninitialised tensor of that dtype, and by default of that shape."""
    dtype = getattr(torch, info.dtype, None)
    if not isinstance(dtype, torch.dtype):
        raise ArgumentError(f"torch has no dtype {info.dtype}")
    return torch.empty(info.shape if shape is None else shape, dtype=dtype, device=device)


def _storage(tensor: torch.Tensor) -> int:
    """Return what a tensor and its views have in common, also if they have no bytes."""
    return int(tensor.untyped_storage()._cdata)


def _read_of(view: torch.Tensor, whole: torch.Tensor) -> Read:
    """Return the block of the contiguous `whole` that a view of it covers, or else all of it."""
    shape = tuple(whole.shape)
    everything = Read.whole(shape)
    steps = [(step, size) for step, size in zip(view.stride(), view.shape, strict=True) if size > 1]
    sizes, offset, slices = dict(steps), view.storage_offset(), []
    if view.dtype != whole.dtype or len(sizes) != len(steps):
        return everything
    for step, size in zip(whole.stride(), shape, strict=True):
        start, offset = divmod(offset, step)
        stop = start + (sizes.pop(step, 1) if size > 1 else 1)
        if stop > size:
            return everything
        slices.append(slice(start, stop))
    return everything if sizes else Read(shape, tuple(slices))


class _Recorder(TorchDispatchMode):
    """Notes each use of the version's tensors, and keeps every write from the model's own."""

    def __init__(self, sources: Mapping[str, torch.Tensor], dtype: torch.dtype | None) -> None:
        super().__init__()
        self._sources = {_storage(tensor): (name, tensor) for name, tensor in sources.items()}
        self._dtype = dtype
        self.reads: dict[str, Read] = {}
        self.written: Counter[int] = Counter()

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not function.is_view:
            for each in tree_leaves((args, kwargs)):
                if isinstance(each, torch.Tensor) and each.numel():
                    self._note_read(each)
        if function is COPY:
            self._check_copy(*args[:2])
        if function is COPY or function in FILLS:
            self.written[_storage(args[0])] += args[0].numel()
        # Biases and a few other parameters keep their real memory during a reload.
        if function._schema.is_mutable and isinstance(args[0], torch.Tensor):
            return args[0]
        return function(*args, **(kwargs or {}))

    def _note_read(self, view: torch.Tensor) -> None:
        if source := self._sources.get(_storage(view)):
            name, whole = source
            read = _read_of(view, whole)
            self.reads[name] = read.joined(self.reads.get(name, read))

    def _check_copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if target.numel() != source.numel():
            raise ArgumentError(f"the model needs the shape {tuple(target.shape)} on this rank")
        # Some layers keep a parameter in a wider dtype than the model's.
        if self._dtype is not None and source.dtype not in (target.dtype, self._dtype):
            raise ArgumentError(f"the model has {target.dtype}, and the option cast is off")


def _loadable(model: Any, is_quantized: bool) -> Iterator[tuple[str, Any, int]]:
    """Yield each parameter that needs weights: its name, itself, and an id that tied ones share."""
    for prefix, layer in model.named_modules():
        # Scales of attention, and some parameters of quantized layers, have defaults.
        if not is_deferred_attention_layer(layer):
            own = layerwise.get_layerwise_info(layer).kernel_tensors[0]
            for name, parameter in layer.named_parameters(recurse=False):
                if not is_quantized or name in ("weight", "bias"):
                    yield f"{prefix}.{name}".lstrip("."), parameter, id(own.get(name, parameter))


def _check_all_is_written(loadable: list[tuple[str, Any, int]], written: Counter[int]) -> None:
    totals: Counter[int] = Counter()
    for _, parameter, tie in loadable:
        totals[tie] += written[_storage(parameter)]
    for name, parameter, tie in loadable:
        if totals[tie] < (needed := get_tensor_load_numel(parameter)):
            raise ArgumentError(
                f"a tensor is missing: the model's {name} would get {totals[tie]} of its "
                f"{needed} elements"
            )


def dry_run(
    model: Any, model_config: Any, tensors: Mapping[str, TensorInfo], *, cast: bool
) -> dict[str, Read]:
    """Return what this rank reads of each tensor that it uses. No weight changes.

    Raises `ArgumentError` unless the tensors fit the model and fill all its parameters.
    """
    sources = {name: empty_like(tensors[name], "meta") for name in sorted(tensors)}
    recorder = _Recorder(sources, None if cast else model_config.dtype)
    current = "the version"

    def give() -> Iterator[tuple[str, torch.Tensor]]:
        nonlocal current
        for name, tensor in sources.items():
            current = f"tensor {name!r}, of {tensors[name].dtype} and shape {tensors[name].shape},"
            yield name, tensor
        current = "the version"

    with checkpoint_form(model):
        # vLLM's wrappers would replace a layer's weights as soon as they have seen all of them.
        for layer in model.modules():
            for tensor in get_layer_tensors(layer).values():
                if hasattr(tensor, "weight_loader"):
                    tensor.weight_loader = layerwise._get_original_loader(tensor)
        try:
            with recorder:
                model.load_weights(give())
        except Exception as error:
            reason = str(error)[:300] or "the model's loader refuses its shape"
            raise ArgumentError(f"{current} does not fit: {reason}") from error
        _check_all_is_written(
            list(_loadable(model, model_config.quantization is not None)), recorder.written
        )
    return recorder.reads


def check_all_is_read(ranks: Sequence[Mapping[str, Read]]) -> None:
    """Raise `ArgumentError` for a tensor that is too large, which vLLM would cut to size."""
    joined: dict[str, Read] = {}
    for reads in ranks:
        for name, read in reads.items():
            joined[name] = read.joined(joined.get(name, read))
    for name, read in joined.items():
        if read.sizes != read.shape:
            raise ArgumentError(
                f"tensor {name!r} has the shape {read.shape}, and the model takes {read.sizes}"
            )
