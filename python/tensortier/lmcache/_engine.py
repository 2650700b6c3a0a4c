"""What the in-process plugin can learn of the engine that it runs in."""

import logging
import sys
from dataclasses import dataclass
from typing import Any, Self

import torch
from lmcache.utils import CacheEngineKey

from tensortier._scopes import digest_of, log_unshared, private_scope
from tensortier.lmcache._common import Settings

LORA_TAG = "lora"

logger = logging.getLogger("tensortier")


def _vllm_facts(vllm: Any) -> list[object]:
    """The settings that change a chunk's bytes, and that LMCache's keys lack."""
    model = vllm.model_config
    parallel = vllm.parallel_config
    return [
        model.revision,
        model.model_weights,
        model.dtype,
        model.quantization,
        model.quantization_config,
        model.hf_overrides,
        # Some kinds of RoPE scaling depend on it.
        model.max_model_len,
        vllm.load_config.load_format,
        vllm.load_config.model_loader_extra_config,
        model.get_layers_start_end_indices(parallel),
        parallel.decode_context_parallel_size,
        parallel.prefill_context_parallel_size,
        parallel.cp_kv_cache_interleave_size,
        vllm.cache_config.cache_dtype,
        vllm.cache_config.kv_cache_layout,
        vllm.lora_config is not None,
    ]


def _read_vllm(config: Any) -> tuple[list[object] | None, bool]:
    """vLLM's facts if they can be read, and whether it serves LoRA adapters."""
    module = sys.modules.get("vllm.config")
    # vLLM shows its configuration only to workers, whose keys the scheduler must then match.
    if module is None or config.enable_scheduler_bypass_lookup:
        return None, False
    try:
        vllm = module.get_current_vllm_config()
        return _vllm_facts(vllm), vllm.lora_config is not None
    except (AssertionError, AttributeError):
        return None, False


@dataclass(frozen=True)
class Engine:
    scope: str
    serves_lora: bool

    @classmethod
    def detect(cls, settings: Settings, config: Any, metadata: Any) -> Self:
        facts, serves_lora = _read_vllm(config)
        if facts is None and settings.shard is None and "vllm.config" in sys.modules:
            remedy = "To share chunks, give engines with the same settings the same `shard` option"
            log_unshared("it cannot read vLLM's settings", remedy)
            return cls(private_scope(), serves_lora)
        if facts is None and settings.kv_format is None and torch.uint8 in metadata.get_dtypes():
            remedy = "To share chunks, name the format in the `kv_format` option"
            log_unshared("a uint8 cache may hold any quantised format", remedy)
            return cls(private_scope(), serves_lora)
        if serves_lora:
            logger.warning(
                "LMCache's keys lack the LoRA adapter, so tensortier stores only the chunks of "
                "requests that name theirs in lmcache.tag.%s",
                LORA_TAG,
            )
        layout = tuple(metadata.kv_shape), metadata.use_mla
        return cls(digest_of(settings.shard, settings.kv_format, layout, facts), serves_lora)

    def name(self, key: CacheEngineKey) -> str:
        # LMCache's own string does not escape tags, so two lists of them can give the same one.
        return f"{self.scope}@{key.to_string()}@{digest_of(key.tags) if key.tags else ''}"

    def may_store(self, key: CacheEngineKey) -> bool:
        """Engines with LoRA have scopes of their own, so what none of them stores is a miss."""
        return not self.serves_lora or LORA_TAG in dict(key.tags or ())
