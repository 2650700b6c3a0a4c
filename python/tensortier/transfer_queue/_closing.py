"""Carries what only a named job's controller knows from `tq.close` to the next attach.

That is which tasks have consumed a sample, and the tags that were put without a field. Each
sample's description is saved with the keys that its values had before. If they are the same at the
attach, the index has not gone to another sample in between.
"""

import logging
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import ray

from tensortier._client import Client
from tensortier._errors import Error
from tensortier.transfer_queue import _controller
from tensortier.transfer_queue._layout import Cell, Description
from tensortier.transfer_queue._liveness import check_namespace
from tensortier.transfer_queue._records import Generation, Records
from tensortier.transfer_queue._signing import Signer

logger = logging.getLogger("tensortier")


def _by_sample(value_keys: Mapping[Cell, str]) -> dict[int, set[str]]:
    grouped = defaultdict(set)
    for (index, _), key in value_keys.items():
        grouped[index].add(key)
    return grouped


def save_descriptions(
    client: Client, signer: Signer, generation: Generation, controller: Any, durable: bool
) -> None:
    """Store the controller's descriptions, unless another process has. A failure is logged."""
    records = Records(client, signer, generation.number, durable)
    try:
        check_namespace(client, generation.controller)
        # The first `tq.close` of any process ends the controller.
        if client.batch_exists([records.closed_key]) == [True]:
            return
        before = _by_sample(records.read_all()[1])
        closed = {
            index: (before[index], sample.partition, sample.key, sample.tag, sample.consumed_by)
            for index, sample in _controller.describe_all(controller).items()
        }
        records.write([records.closed_key], [closed])
    except (Error, ray.exceptions.RayError) as error:
        logger.warning("cannot save which of the job's samples were consumed: %s", error)


def apply_descriptions(
    records: Records, samples: dict[int, Description], value_keys: Mapping[Cell, str]
) -> None:
    """Update `samples` with the descriptions that `save_descriptions` has stored, if any."""
    [closed] = records.read([records.closed_key])
    current = _by_sample(value_keys)
    for index, (before, partition, key, tag, consumed_by) in (closed or {}).items():
        if before == current[index]:
            schemas = samples[index].schemas if index in samples else {}
            samples[index] = Description(partition, key, tag, schemas, consumed_by)
