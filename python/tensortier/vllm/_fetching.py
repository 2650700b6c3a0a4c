"""Brings a rank's part of a version from the store, as tensors for the model's `load_weights`."""

from collections.abc import Iterator, Mapping

import torch

from tensortier.vllm._dry_run import Read, empty_like
from tensortier.weights import Version

# Tensors are fetched together until they have so many bytes.
BATCH_BYTES = 64 << 20


class HostCopy:
    """A rank's part of the last version, kept so that only the next one's changes have to move.

    The model's parameters would not do, since vLLM fuses, repacks and quantizes them.
    """

    def __init__(self) -> None:
        self.parts: dict[str, torch.Tensor] = {}
        self._form: object = None
        self._version: int | None = None

    def load(self, version: Version, reads: Mapping[str, Read]) -> None:
        have, self._version = self._version, None
        form = {name: (version.tensors[name].dtype, read) for name, read in reads.items()}
        if form != self._form:
            have, self._form = None, form
            self.parts = {
                name: empty_like(version.tensors[name], "cpu", read.sizes)
                for name, read in reads.items()
            }
        version.load_into(self.parts, {name: read.slices for name, read in reads.items()}, have)
        self._version = version.info.version


def fetch(
    version: Version, reads: Mapping[str, Read], copy: HostCopy | None
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor in its whole shape, with only the part in `reads` filled.

    They come in the order of their names, so vLLM waits for the parts of few layers at a time.
    """
    names = sorted(version.tensors)
    batch: dict[str, torch.Tensor] = {}
    size = 0
    for name in names:
        batch[name] = empty_like(version.tensors[name], "cpu")
        size += batch[name].nbytes
        if size >= BATCH_BYTES or name == names[-1]:
            _fill(batch, version, reads, copy)
            size = 0
            for each in list(batch):
                yield each, batch.pop(each)


def _fill(
    batch: Mapping[str, torch.Tensor],
    version: Version,
    reads: Mapping[str, Read],
    copy: HostCopy | None,
) -> None:
    slices = {name: reads[name].slices for name in batch if name in reads}
    parts = {name: batch[name][cuts] for name, cuts in slices.items()}
    if copy is not None:
        for name, part in parts.items():
            part.copy_(copy.parts[name])
    elif parts:
        version.load_into(parts, slices)
