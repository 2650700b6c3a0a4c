"""Refuses, at the start, the configurations for which a stored block could be the wrong one."""

import os
from collections.abc import Collection
from typing import Any

from vllm import envs
from vllm.v1 import kv_cache_interface as specs

from tensortier._errors import ArgumentError

# The kinds of layer whose KV depends on nothing but the tokens before it. Types are compared
# exactly, since a subclass may keep other things in its pages.
SERVED_SPECS = (
    specs.FullAttentionSpec,
    specs.SinkFullAttentionSpec,
    specs.MLAAttentionSpec,
    specs.SlidingWindowSpec,
    specs.SlidingWindowMLASpec,
    specs.ChunkedLocalAttentionSpec,
    specs.MambaSpec,
)
SERVED_LAYOUTS = ("LBHNC", "LBNHC", "BLHNC", "BLNHC", "BHLNC")


def refuse_if(condition: object, what: str) -> None:
    """Raise `ArgumentError` if `condition` is true. `what` names the cause, and any remedy."""
    if condition:
        raise ArgumentError(f"tensortier does not serve {what}")


def check_engine(config: Any) -> None:
    """Check what both connectors need."""
    parallel = config.parallel_config
    ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    refuse_if(
        parallel.distributed_executor_backend == "external_launcher" and ranks > 1,
        "the external_launcher executor with several ranks, whose schedulers must never differ",
    )
    media = config.model_config.multimodal_config
    refuse_if(
        media
        and media.mm_processor_cache_gb == 0
        and not config.cache_config.enable_prefix_caching,
        "--mm-processor-cache-gb 0 together with --no-enable-prefix-caching, since vLLM then "
        "names an image by its request and not by its content; drop one of the two",
    )


def check_kv_cache(config: Any, kv_config: Any) -> None:
    """Check what the KV connector needs."""
    check_engine(config)
    parallel = config.parallel_config
    model = config.model_config
    refuse_if(parallel.decode_context_parallel_size > 1, "--decode-context-parallel-size above 1")
    refuse_if(parallel.prefill_context_parallel_size > 1, "--prefill-context-parallel-size above 1")
    refuse_if(parallel.enable_elastic_ep, "--enable-elastic-ep")
    refuse_if(model.is_diffusion, "diffusion models")
    refuse_if(
        model.pooler_config and not model.is_prefix_caching_supported,
        "a pooling model for which vLLM has no prefix caching",
    )
    refuse_if(config.attention_config.use_non_causal, "non-causal attention")
    refuse_if(kv_config.host_group_ids, "HiSparse")
    refuse_if(not kv_config.prefix_cacheable_groups, "an engine without a reusable KV cache")
    refuse_if(
        kv_config.kv_cache_layout not in SERVED_LAYOUTS,
        f"the KV cache layout {kv_config.kv_cache_layout}; "
        f"set VLLM_KV_CACHE_LAYOUT to one of {', '.join(SERVED_LAYOUTS)}",
    )
    algorithm = config.cache_config.prefix_caching_hash_algo
    refuse_if(
        algorithm.startswith("xxhash") and "PYTHONHASHSEED" not in os.environ,
        f"--prefix-caching-hash-algo {algorithm} without PYTHONHASHSEED, since each process then "
        "has other hashes; use sha256, or give every engine the same PYTHONHASHSEED",
    )
    for group in kv_config.kv_cache_groups:
        if group.kv_cache_spec.prefix_cacheable:
            refuse_if(not group.enable_kv_transfer, "a KV cache group that cannot be transferred")
            for spec in specs.iter_layer_specs(group.kv_cache_spec):
                _check_spec(spec)


def check_backends(config: Any, names: Collection[str]) -> None:
    """Check a worker's attention backends. vLLM turns its own prefix cache off for these."""
    refuse_if("CPU_MLA" in names, "the backend CPU_MLA, which cannot prefill after cached tokens")
    refuse_if(
        envs.VLLM_BATCH_INVARIANT and not config.cache_config.enable_prefix_caching,
        "VLLM_BATCH_INVARIANT in an engine that has no prefix caching",
    )


def _check_spec(spec: Any) -> None:
    refuse_if(type(spec) not in SERVED_SPECS, f"layers with a {type(spec).__name__}")
    refuse_if(getattr(spec, "non_causal", False), "non-causal attention")
    refuse_if(
        isinstance(spec, specs.MambaSpec) and spec.mamba_cache_mode != "align",
        "Mamba layers without checkpoints; use --enable-prefix-caching --mamba-cache-mode align",
    )
