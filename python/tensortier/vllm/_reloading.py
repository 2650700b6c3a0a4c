"""Runs a model's own `load_weights` again, under vLLM's layerwise reloading."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader.reload import layerwise
from vllm.platforms import current_platform


def _restore(layer: Any) -> bool:
    """Give a layer that still waits for weights its parameters back. Return whether it did wait."""
    info = layerwise.get_layerwise_info(layer)
    if not info.can_load():
        return False
    layerwise._place_kernel_tensors(layer, info)
    info.reset()
    return True


@contextlib.contextmanager
def checkpoint_form(model: Any) -> Iterator[None]:
    """Give each layer empty parameters as they were before vLLM repacked or quantized them.

    A layer that has not had all its weights by the end gets its old ones back. vLLM has no such
    way out, and would fill the rest of the layer with uninitialised memory.
    """
    layerwise.initialize_layerwise_reload(model)
    try:
        with torch.no_grad():
            yield
    finally:
        for layer in model.modules():
            _restore(layer)
        layerwise.LOADING_LAYERS.clear()
        model._do_torchao_reload = model._original_do_torchao_reload


def _repack_tied_layers(model: Any) -> None:
    """On a CPU, a tied output layer has a packed copy of the embeddings that vLLM leaves stale."""
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        is_unloaded = not layerwise.get_layerwise_info(layer).load_numel
        if isinstance(method, UnquantizedEmbeddingMethod) and is_unloaded and _restore(layer):
            method.process_weights_after_loading(layer)


@contextlib.contextmanager
def _repacking_experts(model: Any) -> Iterator[None]:
    """On a CPU, vLLM packs the weights of experts only if their layer has no kernel yet."""
    methods = (getattr(layer, "quant_method", None) for layer in model.modules())
    kernels = {
        method: method.moe_kernel
        for method in methods
        if isinstance(method, UnquantizedFusedMoEMethod) and current_platform.is_cpu()
    }
    for method in kernels:
        method.moe_kernel = None
    try:
        yield
    finally:
        for method, kernel in kernels.items():
            method.moe_kernel = method.moe_kernel or kernel


def reload(model: Any, model_config: Any, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
    """Replace the model's weights in place, one layer at a time."""
    with checkpoint_form(model), _repacking_experts(model):
        model.load_weights(tensors)
        _repack_tied_layers(model)
        layerwise.finalize_layerwise_reload(model, model_config)
