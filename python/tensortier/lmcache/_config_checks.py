"""Finds misspelt or misplaced options in LMCache's configuration, which LMCache would ignore."""

import argparse
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tensortier._errors import ArgumentError
from tensortier._option_names import TYPO_SIMILARITY, check_names, closest_name, unknown_option
from tensortier._options import OPTIONS
from tensortier.lmcache._common import OWN_OPTIONS

KNOWN_OPTIONS = OPTIONS.union(OWN_OPTIONS)
# What LMCache reads from the JSON of an `--l2-adapter` of the type "plugin".
L2_ENTRIES = (
    *("type", "module_path", "class_name", "config_class_name", "adapter_params"),
    *("affinity_tag", "shared", "eviction", "persist_enabled", "serde"),
)


def check_command_line(arguments: Sequence[str]) -> None:
    """Raise `ArgumentError` for an unknown entry in this adapter's `--l2-adapter` JSON.

    LMCache passes only `adapter_params` to the adapter, so the rest is read from the command line.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--l2-adapter", action="append", default=[])
    for entries in map(json.loads, parser.parse_known_args(arguments)[0].l2_adapter):
        if entries.get("module_path") == __package__:
            if misplaced := sorted(KNOWN_OPTIONS.intersection(entries)):
                raise ArgumentError(f"the option {misplaced[0]!r} belongs in 'adapter_params'")
            check_names(entries, L2_ENTRIES)


def check_extra_config(extra_config: Mapping[str, Any], prefix: str) -> None:
    """Raise `ArgumentError` for one of our options under a misspelt or incomplete `prefix`."""
    plugins = [
        name.removesuffix("module_path") for name in extra_config if name.endswith(".module_path")
    ]
    section, _, own_name = prefix.partition(".")
    for name in extra_config:
        if name == prefix.removesuffix("."):
            raise ArgumentError(f"write each option of {name!r} as one entry, {prefix}OPTION")
        if name.startswith((prefix, *plugins)):
            continue
        # Try each way to split the entry's name into a prefix and an option.
        for separator in re.finditer("[._]", name):
            head = name[: separator.start()] + "."
            option = closest_name(name[separator.end() :], KNOWN_OPTIONS, TYPO_SIMILARITY)
            is_incomplete = head in (f"{section}.", own_name)
            is_misspelt = closest_name(head, [prefix], TYPO_SIMILARITY) is not None
            if option and (is_incomplete or is_misspelt):
                raise unknown_option(name, prefix + option)
