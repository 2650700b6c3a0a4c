"""LMCache ignores entries that it does not know, so those around an adapter's own are checked."""

import argparse
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tensortier._errors import ArgumentError
from tensortier._options import OPTIONS
from tensortier._spelling import SLIP_SIMILARITY, check_names, misspelt, nearest
from tensortier.lmcache._common import OWN_OPTIONS

KNOWN = OPTIONS.union(OWN_OPTIONS)
# What LMCache reads from the JSON of an `--l2-adapter` of the type "plugin".
L2_ENTRIES = (
    *("type", "module_path", "class_name", "config_class_name", "adapter_params"),
    *("affinity_tag", "shared", "eviction", "persist_enabled", "serde"),
)


def check_command_line(arguments: Sequence[str]) -> None:
    """Only the command line shows what stands beside `adapter_params`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--l2-adapter", action="append", default=[])
    for entries in map(json.loads, parser.parse_known_args(arguments)[0].l2_adapter):
        if entries.get("module_path") == __package__:
            if misplaced := sorted(KNOWN.intersection(entries)):
                raise ArgumentError(f"the option {misplaced[0]!r} belongs in 'adapter_params'")
            check_names(entries, L2_ENTRIES)


def check_extra_config(extra_config: Mapping[str, Any], prefix: str) -> None:
    """Refuses an option that follows a slip of this plugin's `prefix`, or only a part of it."""
    plugins = [it.removesuffix("module_path") for it in extra_config if it.endswith(".module_path")]
    section, _, own_name = prefix.partition(".")
    for name in extra_config:
        if name == prefix.removesuffix("."):
            raise ArgumentError(f"write each option of {name!r} as one entry, {prefix}OPTION")
        if name.startswith((prefix, *plugins)):
            continue
        for separator in re.finditer("[._]", name):
            head = name[: separator.start()] + "."
            option = nearest(name[separator.end() :], KNOWN, SLIP_SIMILARITY)
            is_slip = head in (f"{section}.", own_name) or nearest(head, [prefix], SLIP_SIMILARITY)
            if option and is_slip:
                raise misspelt(name, prefix + option)
