"""Draw the JSON of peers.py or loads.py as an SVG file beside it."""

import argparse
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import matplotlib
from harness import Row
from matplotlib.figure import Figure

BLUES = ("#0b5cad", "#6fb1ee", "#12a08a")
GREYS = ("#555b63", "#b4b9c0")
ORANGE = "#e08a2e"
LOCAL = {
    "tensortier-shm": ("tensortier, shared memory", BLUES[0]),
    "mooncake-local": ("Mooncake, same host", GREYS[0]),
    "valkey": ("Valkey", ORANGE),
}
NETWORK = {
    "tensortier-tcp": ("tensortier, TCP", BLUES[0]),
    "tensortier-tls": ("tensortier, TLS", BLUES[2]),
    "tensortier-quic": ("tensortier, QUIC", BLUES[1]),
    "mooncake-tcp": ("Mooncake, TCP", GREYS[0]),
    "valkey": ("Valkey", ORANGE),
}
Series = tuple[str, str, dict[str, float]]  # name, colour, and the value of each group


def bars(axes: Any, title: str, series: list[Series]) -> None:
    """Draw a grouped bar chart, with one bar in each group for each series."""
    groups = list(series[0][2])
    width = 0.84 / len(series)
    for at, (name, colour, values) in enumerate(series):
        positions = [groups.index(group) + (at + 0.5) * width - 0.42 for group in values]
        drawn = axes.bar(positions, list(values.values()), 0.92 * width, color=colour, label=name)
        axes.bar_label(drawn, fmt=lambda y: f"{y:.{int(y < 100)}f}", fontsize=7, padding=1)
    axes.set_xticks(range(len(groups)), groups)
    axes.set_title(title, loc="left", fontsize=10)
    axes.set_ylim(0, 1.45 * max(max(values.values()) for *_, values in series))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8, loc="upper left", ncols=2)


def column(rows: Iterable[Row], group: Callable[[Row], str], name: str) -> dict[str, float]:
    return {group(row): row[name] for row in rows}


def where(rows: list[Row], **wanted: object) -> list[Row]:
    return [row for row in rows if wanted.items() <= row.items()]


def size(row: Row) -> str:
    return f"{row['size'][:-1]} {row['size'][-1]}iB"


def draw_peers(figure: Figure, rows: list[Row]) -> None:
    places = {"On one host": LOCAL, "Over the network stack": NETWORK}
    for panels, (place, stores) in zip(figure.subplots(2, 2), places.items(), strict=True):
        for axes, verb in zip(panels, ("put", "get"), strict=True):
            series = [
                (name, colour, column(where(rows, driver=driver), size, f"{verb}_GB/s"))
                for driver, (name, colour) in stores.items()
            ]
            bars(axes, f"{place}: {verb}, GB/s", series)


def draw_loads(figure: Figure, results: dict[str, list[Row]]) -> None:
    (eviction, clients), (lookups, objects) = figure.subplots(2, 2)
    stores = ("with room", GREYS[1], "empty_GB/s"), ("evicting", BLUES[0], "full_GB/s")
    series = [
        (name, colour, column(results["eviction"], size, key)) for name, colour, key in stores
    ]
    bars(eviction, "Puts over shared memory, GB/s", series)

    def by_count(transport: str) -> dict[str, float]:
        rows = where(results["clients"], transport=transport)
        return column(rows, lambda row: str(row["clients"]), "GB/s")

    series = [("shared memory", BLUES[0], by_count("shm")), ("TCP", BLUES[1], by_count("tcp"))]
    bars(clients, "Total GB/s, by the number of client processes", series)

    def by_transport(target: str) -> dict[str, float]:
        rows = where(results["lookups"], load="bulk", on=target)
        return column(rows, lambda row: row["transport"], "p99_us")

    series = [
        ("idle", GREYS[1], by_transport("nothing")),
        ("bulk on another node", GREYS[0], by_transport("other node")),
        ("bulk on this node", BLUES[0], by_transport("same node")),
    ]
    bars(lookups, "p99 of a lookup of 32 keys, µs", series)
    series = [
        (verb, colour, column(results["objects"], lambda row: f"{row['objects']:,}", f"{verb}_ns"))
        for verb, colour in zip(("put", "get", "exists"), BLUES, strict=True)
    ]
    bars(objects, "Nanoseconds a key, by the number of objects", series)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    path = parser.parse_args().results
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    figure = Figure(figsize=(10, 6), layout="constrained")
    results = json.loads(path.read_text())
    if isinstance(results, list):
        draw_peers(figure, results)
    else:
        draw_loads(figure, results)
    figure.savefig(path.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
