"""Key prefixes, which hold all that decides a value's bytes and is not in vLLM's own hashes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import vllm
from vllm.config.utils import get_hash_factors, normalize_value

from tensortier._key_prefixes import digest_of
from tensortier.vllm._engine import Engine
from tensortier.vllm._messages import Adapter
from tensortier.vllm._options import Options
from tensortier.vllm._weights import WeightsDigest, digest_encoder, digest_model, gather_experts

# The version of the keys and of the values' layout.
FORMAT = 1
# Every setting of the model counts, including any that a later vLLM adds, except these. They change
# no byte of a block, or only through `hf_config`, the tokens or the weights, which count.
IGNORED_MODEL_SETTINGS = {
    *("model_weights", "hf_config_path", "hf_token", "hf_overrides", "config_format", "seed"),
    *("tokenizer", "tokenizer_mode", "tokenizer_revision", "skip_tokenizer_init"),
    *("served_model_name", "allowed_local_media_path", "allowed_media_domains"),
    *("max_model_len", "spec_target_max_model_len", "enforce_eager", "disable_cascade_attn"),
    *("max_logprobs", "logprobs_mode", "return_sampling_mask", "use_fp64_gumbel"),
    *("generation_config", "override_generation_config", "logits_processors", "pooler_config"),
    *("enable_sleep_mode", "sleep_preserve_parameter_names", "sleep_mode_backend"),
    *("sleep_mode_offload_cudagraph", "enable_nccl_comm_suspend", "enable_cumem_allocator"),
    *("enable_prompt_embeds", "enable_trace_replay", "io_processor_plugin", "trust_remote_code"),
    *("renderer_num_workers", "multimodal_config"),
}
MEDIA_SETTINGS = (
    *("mm_encoder_attn_dtype", "mm_encoder_fp8_scale_path", "mm_hasher_algorithm"),
    *("video_pruning_rate", "video_pruning_method"),
)
CACHE_SETTINGS = (
    *("cache_dtype", "kv_cache_dtype_skip_layers", "sliding_window", "prefix_caching_hash_algo"),
    *("kv_sharing_fast_prefill", "swa_bounded_replay", "use_replayssm", "use_kda_recoverssm"),
)


def _without(settings: dict[str, Any] | None, *names: str) -> dict[str, Any]:
    return {name: value for name, value in (settings or {}).items() if name not in names}


def _media_settings(media: Any) -> object:
    # An engine that only encodes moves its preprocessing to the GPU by itself, and its outputs are
    # still meant for the others.
    reading = {
        kind: _without(each, "backend", "device") for kind, each in media.media_io_kwargs.items()
    }
    return (
        [getattr(media, name) for name in MEDIA_SETTINGS],
        _without(media.mm_processor_kwargs, "device"),
        {kind: each for kind, each in reading.items() if each},
    )


def _model_settings(model: Any) -> object:
    # LongRoPE switches to other frequencies when the engine's length passes the model's first one.
    text = model.hf_text_config
    is_long_rope = "longrope" in repr(getattr(text, "rope_parameters", None))
    return normalize_value(
        (
            get_hash_factors(model, IGNORED_MODEL_SETTINGS),
            model.max_model_len if is_long_rope else None,
            model.multimodal_config and _media_settings(model.multimodal_config),
        )
    )


def encoder_prefix(engine: Engine, tag: str | None) -> str:
    """Return the prefix for encoder outputs. It reads the encoder's weights in the workers."""
    # Ranks that each hold the whole encoder count once, and so agree with an engine of one rank.
    weights = list(dict.fromkeys(filter(None, engine.call_workers(digest_encoder))))
    return digest_of(
        FORMAT, vllm.__version__, tag, _model_settings(engine.config.model_config), weights
    )


class Keyspace(NamedTuple):
    """Where a request's blocks are in the store."""

    prefix: str
    adapter: Adapter | None


class Identity:
    """Chooses the prefix of each request's KV blocks, from the weights that the workers have now.

    Attributes:
        model_prefix: What every prefix has started with since the weights were last read.
    """

    def __init__(
        self,
        engine: Engine,
        options: Options,
        forms: object,
        load_adapter: Callable[[Any], list[str | None]],
    ) -> None:
        config = engine.config
        draft = config.speculative_config and config.speculative_config.draft_model_config
        is_data_parallel = config.parallel_config.data_parallel_size > 1
        gathers_experts = is_data_parallel and config.model_config.is_moe and not options.weights_id
        self._settings = digest_of(
            (FORMAT, vllm.__version__, options.tag, forms),
            _model_settings(config.model_config),
            draft and (config.speculative_config.method, _model_settings(draft)),
            [getattr(config.cache_config, name) for name in CACHE_SETTINGS],
            engine.call_workers(gather_experts) if gathers_experts else None,
        )
        self._engine = engine
        self._weights_id = options.weights_id
        self._load_adapter = load_adapter
        self._weights: list[WeightsDigest] = []
        self._own_experts: list[str] | None = None
        self._weights_epoch = -1
        self._version = ""
        # Each adapter, with one digest for all its ranks.
        self._adapters: dict[int, tuple[Adapter, str]] = {}
        self._adapters_epoch = engine.adapters_epoch
        self.model_prefix = ""
        self._read_weights()
        self._first_weights = self._weights
        self._choose_prefix()

    @property
    def is_fresh(self) -> bool:
        """Whether `refresh` would return at once."""
        return self._weights_epoch == self._engine.weights_epoch

    def refresh(self) -> None:
        """Read the weights again if they may have changed. The engine must be awake."""
        if not self.is_fresh:
            self._read_weights()
        elif self._engine.weight_version == self._version:
            return
        self._choose_prefix()

    def _choose_prefix(self) -> None:
        self._version = self._engine.weight_version
        weights: object = [each.common for each in self._weights], self._own_experts
        if self._weights_id and self._weights == self._first_weights:
            weights = self._weights_id
        self.model_prefix = digest_of(self._settings, weights, self._version)

    def _read_weights(self) -> None:
        weights = self._engine.call_workers(digest_model)
        # Data-parallel ranks compare their experts only at the start, when all of them are at the
        # same point. If nothing but experts changes later, each rank takes keys of its own.
        if [each.common for each in weights] != [each.common for each in self._weights]:
            self._own_experts = None
        elif weights != self._weights:
            self._own_experts = [each.experts for each in weights]
        self._weights = weights
        self._weights_epoch = self._engine.weights_epoch

    def forget_adapter(self, adapter_id: int) -> None:
        """Have the workers digest the adapter again before its next use."""
        self._adapters.pop(adapter_id, None)

    def keyspace(self, request: Any) -> Keyspace:
        """Return the request's keyspace. Call `refresh` first."""
        lora = request.lora_request
        if lora is None:
            return Keyspace(self.model_prefix, None)
        if self._adapters_epoch != self._engine.adapters_epoch:
            self._adapters_epoch = self._engine.adapters_epoch
            self._adapters.clear()
        if (known := self._adapters.get(lora.lora_int_id)) is None:
            adapter = Adapter(lora.lora_int_id, tuple(self._load_adapter(lora)))
            known = self._adapters[lora.lora_int_id] = adapter, digest_of(adapter.digests)
        adapter, digest = known
        return Keyspace(f"{self.model_prefix}-{digest}", adapter)
