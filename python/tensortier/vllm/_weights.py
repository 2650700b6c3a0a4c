"""Digests of the weights that a worker has in memory. Everything here runs in the workers."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from vllm.distributed import get_dp_group, get_pp_group

from tensortier._tensor_digest import digest_tensors

PROBE_ROWS = 4


class WeightsDigest(NamedTuple):
    """`experts` covers the weights that differ between the data-parallel ranks of one model."""

    common: str
    experts: str


def _probe(layer: Any) -> torch.Tensor:
    """Return a linear layer's output for a fixed input.

    On a CPU, vLLM hands the layer's weight to a kernel library and keeps an empty parameter.
    """
    generator = torch.Generator().manual_seed(0)
    shape = (PROBE_ROWS, layer.input_size_per_partition)
    rows = torch.randn(shape, generator=generator, dtype=torch.float32).to(layer.weight.dtype)
    return layer.cpu_linear(rows, layer.weight, None)


def _weights(model: Any, wanted: Callable[[str], bool]) -> Iterator[tuple[str, torch.Tensor]]:
    seen = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not isinstance(tensor, torch.Tensor) or id(tensor) in seen or not wanted(name):
            continue
        seen.add(id(tensor))
        if not tensor.numel():
            layer = model.get_submodule(name.rpartition(".")[0])
            if hasattr(layer, "cpu_linear") and hasattr(layer, "input_size_per_partition"):
                tensor = _probe(layer)
        # With --enable-lora, each layer is wrapped in another.
        yield name.replace(".base_layer.", "."), tensor


@torch.inference_mode()  # type: ignore[untyped-decorator]
def _digest_part(worker: Any, *, experts: bool) -> str:
    """Digest either the experts that only this data-parallel rank has, or all else."""
    models = [model for model in (worker.get_model(), worker.get_draft_model()) if model]
    has_own_experts = worker.vllm_config.parallel_config.data_parallel_size > 1

    def wanted(name: str) -> bool:
        return (has_own_experts and ".experts." in name) == experts

    return digest_tensors(weight for model in models for weight in _weights(model, wanted))


def digest_model(worker: Any) -> WeightsDigest:
    """Digest this rank's part of the model and of any draft model."""
    return WeightsDigest(_digest_part(worker, experts=False), _digest_part(worker, experts=True))


def gather_experts(worker: Any) -> list[str]:
    """Return the digests of every data-parallel rank's experts. All ranks must call it together."""
    ranks = get_dp_group()
    digests = [""] * ranks.world_size
    own = _digest_part(worker, experts=True)
    torch.distributed.all_gather_object(digests, own, group=ranks.cpu_group)
    return digests


@torch.inference_mode()  # type: ignore[untyped-decorator]
def digest_encoder(worker: Any) -> str | None:
    """Digest all but the language model, which an engine that only encodes does not load."""
    if not get_pp_group().is_first_rank:
        return None
    model = worker.get_model()
    left_out = tuple(f"{name}." for name in model._language_model_names)
    return digest_tensors(_weights(model, lambda name: not name.startswith(left_out)))


def _adapter_tensors(adapter: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for name, layer in sorted(adapter.loras.items()):
        for side in layer.lora_a, layer.lora_b:
            parts = side if isinstance(side, list) else [side]
            for index, part in enumerate(parts):
                if part is not None:
                    yield f"{name}/{index}/{layer.scaling}", part


class Adapters:
    """The digests of a worker's LoRA adapters.

    vLLM's hashes have only an adapter's name and path. Its files would not do either: they may be
    rewritten while a worker still has the old adapter, which it reads again whenever it likes.
    """

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._known: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._changed: set[int] = set()

    def _loaded(self) -> dict[int, Any]:
        return dict(self._worker.model_runner.lora_manager._adapter_manager.list_adapters())

    def _update(self, adapter_id: int, adapter: Any) -> str | None:
        reference, before = self._known.get(adapter_id, (None, None))
        if adapter is not None and reference is not None and reference() is adapter:
            return before
        digest = None
        if adapter is None:
            self._known.pop(adapter_id, None)
        else:
            digest = digest_tensors(_adapter_tensors(adapter))
            self._known[adapter_id] = weakref.ref(adapter), digest
        if before not in (None, digest):
            self._changed.add(adapter_id)
        return digest

    def digest(self, adapter_id: int) -> str | None:
        """Return the digest of the adapter that is loaded under the id, if there is one."""
        return self._update(adapter_id, self._loaded().get(adapter_id))

    def load(self, lora_request: Any) -> str | None:
        """Load the adapter, as the request's first step would, and return its digest."""
        self._worker.add_lora(lora_request)
        return self.digest(lora_request.lora_int_id)

    def take_changed(self) -> set[int]:
        """Return the ids of the digested adapters that have since been unloaded or replaced."""
        loaded = self._loaded() if self._known else {}
        for adapter_id in list(self._known):
            self._update(adapter_id, loaded.get(adapter_id))
        changed = self._changed
        self._changed = set()
        return changed
