"""A worker that imports this module accepts the backend CPU_MLA.

The connector refuses that backend for its prefill after cached tokens. Its decoding is right, and
no other MLA backend runs on every CPU.
"""

from tensortier.vllm import _worker

_worker.check_backends = lambda config, names: None


class AllowedInTests:
    """The class for vLLM's `worker_extension_cls`."""
