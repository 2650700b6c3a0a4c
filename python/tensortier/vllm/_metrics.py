"""The connector's statistics, for vLLM's log and its `/metrics`."""

from dataclasses import dataclass
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

COUNTERS = {
    "loaded_values": "Values loaded from tensortier. A value is one block of one rank.",
    "loaded_bytes": "Bytes loaded from tensortier.",
    "failed_loads": "Values that a lookup found and a load did not get.",
    "saved_values": "Values saved to tensortier that it did not have.",
    "saved_bytes": "Bytes of the values saved to tensortier.",
    "failed_saves": "Values that tensortier did not take.",
    "skipped_blocks": "Blocks not saved because earlier saves held too much of the KV cache.",
    "store_errors": "Failures of the scheduler's calls to tensortier, which count as misses.",
    "weight_changes": "Times that the weights were found to have changed, which gives new keys.",
}
TIMINGS = {
    "lookup": "Seconds that a lookup in tensortier took.",
    "load": "Seconds from the start of a load until a step saw its end.",
    "save": "Seconds from the start of a save until a step saw its end.",
}
HELD_BLOCKS = "held_blocks"
BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


@dataclass
class Stats(KVConnectorStats):
    """`data` has a number for each counter, a list for each timing, and the gauge's last value."""

    data: dict[str, Any]

    def count(self, counter: str, amount: int) -> None:
        if amount:
            self.data[counter] = self.data.get(counter, 0) + amount

    def observe(self, timing: str, seconds: float) -> None:
        self.data.setdefault(timing, []).append(seconds)

    def take(self) -> "Stats | None":
        """Return what has been recorded, if anything, and start again."""
        taken = Stats(self.data)
        self.reset()
        return None if taken.is_empty() else taken

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "Stats") -> Self:
        for name, value in other.data.items():
            is_summed = name in self.data and name != HELD_BLOCKS
            self.data[name] = self.data[name] + value if is_summed else value
        return self

    def reduce(self) -> dict[str, int | float]:
        line: dict[str, int | float] = {}
        for name, value in self.data.items():
            if name in TIMINGS:
                line[f"mean_{name}_ms"] = round(1000 * sum(value) / len(value), 1)
            else:
                line[name] = value
        return line


class PromMetrics(KVConnectorPromMetrics):
    """Keeps the statistics of each engine under names that start with `vllm:tensortier_`."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)

        def declare(kind: Any, name: str, text: str, **options: Any) -> Any:
            return kind(f"vllm:tensortier_{name}", text, labelnames=self._labelnames, **options)

        metrics = {name: declare(self._counter_cls, name, text) for name, text in COUNTERS.items()}
        for name, text in TIMINGS.items():
            metrics[name] = declare(self._histogram_cls, f"{name}_seconds", text, buckets=BUCKETS)
        text = "Blocks of the KV cache that saves to tensortier are holding."
        metrics[HELD_BLOCKS] = declare(
            self._gauge_cls, HELD_BLOCKS, text, multiprocess_mode="mostrecent"
        )
        self._by_engine = {
            engine: {name: metric.labels(*labels) for name, metric in metrics.items()}
            for engine, labels in self.per_engine_labelvalues.items()
        }

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, value in transfer_stats_data.items():
            metric = self._by_engine[engine_idx][name]
            if name in COUNTERS:
                metric.inc(value)
            elif name in TIMINGS:
                for seconds in value:
                    metric.observe(seconds)
            else:
                metric.set(value)
