"""The connectors' options, from `kv_connector_extra_config` or `ec_connector_extra_config`."""

from collections.abc import Mapping
from typing import Any

from tensortier._best_effort_cache import CACHE_OPTIONS
from tensortier._key_prefixes import read_label
from tensortier._options import check_options, read_seconds

HANDOFF_TTL_SECONDS = 30.0
MAX_PIN_SECONDS = 3600.0


class Options:
    """The checked options. `store` has those that go to the client."""

    def __init__(self, given: Mapping[str, Any], *further_names: str) -> None:
        check_options(given, "tag", *CACHE_OPTIONS, *further_names)
        self.store = dict(given)
        self.tag = read_label("tag", self.store.pop("tag", None))
        self.weights_id = read_label("weights_id", self.store.pop("weights_id", None))
        ttl = self.store.pop("handoff_ttl", None)
        ttl = HANDOFF_TTL_SECONDS if ttl is None else ttl
        self.handoff_ttl = read_seconds("handoff_ttl", ttl, 1, MAX_PIN_SECONDS)
