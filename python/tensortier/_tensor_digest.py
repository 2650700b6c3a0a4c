"""A digest of tensors that is computed on their own device, at the speed of its memory."""

import hashlib
from collections.abc import Iterable, Iterator

import torch

from tensortier._memory import bytes_of

WORD_BYTES = 8
# The length of a row in words is prime, so that no layer's rows line up with these.
ROW_WORDS = 4093


def _sums(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Lay the tensor's bytes out as rows of 64-bit words, and yield the row and column sums.

    Integer sums do not depend on the order of their terms, so every device gets the same ones.
    """
    content = bytes_of(tensor)
    if content.storage_offset() % WORD_BYTES:
        content = content.clone()
    whole = len(content) - len(content) % (ROW_WORDS * WORD_BYTES)
    if whole:
        rows = content[:whole].view(torch.int64).view(-1, ROW_WORDS)
        yield rows.sum(0)
        yield rows.sum(1)
    yield content[whole:]


def digest_tensors(tensors: Iterable[tuple[str, torch.Tensor]]) -> str:
    """Return a digest of the names, dtypes, shapes and bytes of the tensors.

    It tells apart weights that were trained or edited. It is no defence against weights that were
    built to collide.
    """
    digest = hashlib.sha256()
    for name, tensor in tensors:
        digest.update(repr((name, tensor.dtype, tuple(tensor.shape))).encode())
        if hasattr(tensor, "__tensor_flatten__"):
            # A quantized tensor of this kind has no bytes of its own, and wraps those that do.
            parts, _ = tensor.__tensor_flatten__()
            digest.update(digest_tensors((part, getattr(tensor, part)) for part in parts).encode())
        elif not tensor.is_meta:
            # A transposed weight is dense in the order of its strides, and then needs no copy.
            order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
            digest.update(bytes(order))
            for sums in _sums(tensor.data.permute(order)):
                digest.update(sums.cpu().numpy())
    return digest.hexdigest()[:32]
