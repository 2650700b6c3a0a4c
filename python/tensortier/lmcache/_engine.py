"""Finds the settings of the inference engine around the in-process plugin, to build keys."""

import logging
import sys
from dataclasses import dataclass
from typing import Any, Self

import torch
from lmcache.utils import CacheEngineKey

from tensortier._key_prefixes import digest_of, random_prefix, warn_not_shared
from tensortier.lmcache._common import Settings

LORA_TAG = "lora"

logger = logging.getLogger("tensortier")


def _vllm_settings(vllm: Any) -> list[object]:
    """Return the settings that change a chunk's bytes, and that LMCache's keys lack."""
    model = vllm.model_config
    parallel = vllm.parallel_config
    return [
        model.revision,
        model.model_weights,
        model.dtype,
        model.quantization,
        model.quantization_config,
        model.hf_overrides,
        # Some kinds of RoPE scaling depend on the maximum length.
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
    """Return vLLM's settings, or `None` if unreadable, and whether it serves LoRA adapters."""
    module = sys.modules.get("vllm.config")
    # Only workers can read vLLM's configuration. With `enable_scheduler_bypass_lookup` the
    # scheduler looks keys up too, so the keys must not depend on that configuration.
    if module is None or config.enable_scheduler_bypass_lookup:
        return None, False
    try:
        vllm = module.get_current_vllm_config()
        return _vllm_settings(vllm), vllm.lora_config is not None
    except (AssertionError, AttributeError):
        return None, False


@dataclass(frozen=True)
class Engine:
    """The key prefix of one inference engine, which engines with the same settings share."""

    prefix: str
    serves_lora: bool

    @classmethod
    def detect(cls, settings: Settings, config: Any, metadata: Any) -> Self:
        """Derive the prefix. It is random if the settings that decide the bytes are unknown."""
        vllm_settings, serves_lora = _read_vllm(config)
        if vllm_settings is None and settings.shard is None and "vllm.config" in sys.modules:
            remedy = "To share chunks, give engines with the same settings the same `shard` option"
            warn_not_shared("it cannot read vLLM's settings", remedy)
            return cls(random_prefix(), serves_lora)
        if (
            vllm_settings is None
            and settings.kv_format is None
            and torch.uint8 in metadata.get_dtypes()
        ):
            remedy = "To share chunks, name the format in the `kv_format` option"
            warn_not_shared("a uint8 cache may hold any quantised format", remedy)
            return cls(random_prefix(), serves_lora)
        if serves_lora:
            logger.warning(
                "LMCache's keys lack the LoRA adapter, so tensortier stores only the chunks of "
                "requests that name theirs in lmcache.tag.%s",
                LORA_TAG,
            )
        layout = tuple(metadata.kv_shape), metadata.use_mla
        return cls(
            digest_of(settings.shard, settings.kv_format, layout, vllm_settings), serves_lora
        )

    def store_key(self, key: CacheEngineKey) -> str:
        """Return the key under which the store has the chunk."""
        # LMCache's own string does not escape tags, so different tags can give the same string.
        return f"{self.prefix}@{key.to_string()}@{digest_of(key.tags) if key.tags else ''}"

    def may_store(self, key: CacheEngineKey) -> bool:
        """Return false if the engine serves LoRA and the key does not name its adapter.

        Loads need no such check: engines with LoRA have their own prefixes, so such keys miss.
        """
        return not self.serves_lora or LORA_TAG in dict(key.tags or ())
