"""Converts between descriptions of samples and the state of TransferQueue's controller."""

import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
from transfer_queue.controller import DataPartitionStatus
from transfer_queue.metadata import BatchMeta

from tensortier._errors import Error
from tensortier.transfer_queue._layout import Description, Schema

CHECKPOINT_FILE = "controller_state.pkl"
SNAPSHOT_TIMEOUT_SECONDS = 60


def find() -> Any:
    """Return the handle of this Ray cluster's controller."""
    return ray.get_actor("TransferQueueController", namespace="transfer_queue")


def _schema(batch_schema: Mapping[str, Any], row: int) -> Schema:
    """Return one row's part of the schema that TransferQueue has for a field of a batch."""
    shapes = batch_schema.get("per_sample_shapes")
    shape = shapes[row] if shapes else batch_schema["shape"]
    return None if shape is None else (batch_schema["dtype"], tuple(shape))


def describe_batch(
    metadata: BatchMeta, keys: Sequence[str | None], schemas: Mapping[str, Mapping[str, Any]]
) -> dict[int, Description]:
    """Describe the samples of a put, with only the fields that it writes."""
    tags = metadata.get_all_custom_meta()
    return {
        index: Description(
            metadata.partition_ids[row],
            keys[row],
            tags[row],
            {name: _schema(schema, row) for name, schema in schemas.items()},
        )
        for row, index in enumerate(metadata.global_indexes)
    }


def _describe_partitions(partitions: Iterable[DataPartitionStatus]) -> dict[int, Description]:
    descriptions = {}
    for partition in partitions:
        consumed = {task: status.tolist() for task, status in partition.consumption_status.items()}
        for index in partition.global_indexes:
            schemas = {
                name: _schema(meta.to_batch_schema([index]), 0)
                for name, meta in partition.field_metadata.items()
                if index in meta.global_indexes
            }
            descriptions[index] = Description(
                partition.partition_id,
                partition.revert_keys_mapping.get(index),
                partition.custom_meta.get(index, {}),
                schemas,
                # An index may be allocated before the status has grown to include it.
                [task for task, status in consumed.items() if any(status[index : index + 1])],
            )
    return descriptions


def describe_checkpoint(directory: Path) -> dict[int, Description]:
    """Describe the samples of a checkpoint. Raises `Error` if its controller's file is damaged."""
    path = directory / CHECKPOINT_FILE
    try:
        return _describe_partitions(pickle.loads(path.read_bytes())["partitions"].values())
    except Exception as error:  # A damaged pickle can raise anything.
        raise Error(f"the checkpoint {str(path)!r} is damaged: {error!r}") from error


def describe_all(controller: Any) -> dict[int, Description]:
    """Describe the samples of a running controller."""
    names = ray.get(controller.list_partitions.remote(), timeout=SNAPSHOT_TIMEOUT_SECONDS)
    calls = [controller.get_partition_snapshot.remote(name) for name in names]
    return _describe_partitions(filter(None, ray.get(calls, timeout=SNAPSHOT_TIMEOUT_SECONDS)))


def _partition(name: str, samples: Mapping[int, Description]) -> DataPartitionStatus:
    partition = DataPartitionStatus(partition_id=name)
    partition.ensure_samples_capacity(max(samples) + 1)
    partition.global_indexes.update(samples)
    produced: dict[tuple[str, Schema], list[int]] = defaultdict(list)
    consumed: dict[str, list[int]] = defaultdict(list)
    for index, sample in sorted(samples.items()):
        partition.set_custom_meta({index: sample.tag})
        if sample.key is not None:
            partition.keys_mapping[sample.key] = index
            partition.revert_keys_mapping[index] = sample.key
        for field_and_schema in sample.schemas.items():
            produced[field_and_schema].append(index)
        for task in sample.consumed_by:
            consumed[task].append(index)
    for (field, schema), indexes in produced.items():
        dtype, shape = schema or (None, None)
        meta = {"dtype": dtype, "shape": shape, "is_nested": False, "is_non_tensor": not schema}
        partition.update_production_status(indexes, [field], {field: meta})
    for task, indexes in consumed.items():
        partition.mark_consumed(task, indexes)
    return partition


def _load_partitions(controller: Any, partitions: dict[str, DataPartitionStatus]) -> None:
    """Load a checkpoint that has these partitions. This runs in the controller's process.

    The controller reads a checkpoint only from a file, which must be on its own host.
    """
    indexes = {name: set(partition.global_indexes) for name, partition in partitions.items()}
    allocated = set().union(*indexes.values())
    counter = max(allocated) + 1
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, CHECKPOINT_FILE)
        controller.save_checkpoint(str(path))
        state = pickle.loads(path.read_bytes())
        state["partitions"] = partitions
        state["index_manager"] = {
            "partition_to_indexes": indexes,
            "reusable_indexes": [index for index in range(counter) if index not in allocated],
            "global_index_counter": counter,
            "allocated_indexes": allocated,
        }
        path.write_bytes(ray.cloudpickle.dumps(state))
        controller.load_checkpoint(str(path))


def restore(controller: Any, descriptions: Mapping[int, Description]) -> None:
    """Make a new controller serve these samples, and give their indexes to no others."""
    grouped: dict[str, dict[int, Description]] = defaultdict(dict)
    for index, sample in descriptions.items():
        grouped[sample.partition][index] = sample
    if grouped:
        partitions = {name: _partition(name, samples) for name, samples in grouped.items()}
        ray.get(controller.__ray_call__.remote(_load_partitions, partitions))
