"""vLLM's weight-transfer interface, in a worker: loads one version of `Weights` into the model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from vllm.distributed.weight_transfer.base import WeightTransferEngine

from tensortier._errors import ArgumentError, Error
from tensortier._options import check_options
from tensortier.vllm._dry_run import Read, dry_run
from tensortier.vllm._fetching import HostCopy, fetch
from tensortier.vllm._reloading import reload
from tensortier.weights import Version, Weights

SWITCHES = {"cast": False, "check": True, "deltas": False, "fan_out": True, "keep_caches": False}


class Settings:
    """The checked `init_info`. `store` has the options that go to the client."""

    def __init__(self, given: object) -> None:
        if not isinstance(given, Mapping) or "name" not in given:
            raise ArgumentError('init_info must name the model, as in {"name": "policy"}')
        check_options(given, "name", *SWITCHES)
        self.store = dict(given)
        self.name = self.store.pop("name")
        self.switches = {name: self.store.pop(name, value) for name, value in SWITCHES.items()}
        for name, value in self.switches.items():
            if not isinstance(value, bool):
                raise ArgumentError(f"{name} must be true or false, not {value!r}")


class Prepared(NamedTuple):
    """A worker's answer that it can load a version, and what it would read of it."""

    version: int
    reads: dict[str, Read]
    keeps_caches: bool


def _number_in(update_info: object) -> Any:
    # A default of the newest version would let workers and engines load different ones.
    match update_info:
        case {"version": number, **others} if number is not None and not others:
            return number
    raise ArgumentError(f'update_info must be like {{"version": 7}}, not {update_info!r}')


class WeightTransfer(WeightTransferEngine):
    """The backend `tensortier`. vLLM creates one in each worker, and calls it from one thread."""

    supports_draft_weight_update = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._weights: Weights | None = None
        self._switches = SWITCHES
        self._copy: HostCopy | None = None
        self._open: Version | None = None
        self._reads: dict[str, Read] = {}

    def parse_init_info(self, init_dict: object) -> Settings:
        return Settings(init_dict)

    def init_transfer_engine(self, init_info: Settings) -> None:
        switches = init_info.switches
        weights = Weights(init_info.name, fan_out=switches["fan_out"], **init_info.store)
        self.shutdown()
        self._weights, self._switches = weights, switches
        self._copy = HostCopy() if switches["deltas"] else None

    def start_weight_update(self) -> None:
        """Do nothing. The model stays usable until `update_weights`, which does all the work."""

    def finish_weight_update(self) -> None:
        """Do nothing. See `start_weight_update`."""

    def prepare(self, update_info: object) -> Prepared:
        """Open and check the version, which then stays in the store. No weight changes."""
        if self._weights is None:
            raise Error("call init_weight_transfer_engine before update_weights")
        self.abandon()
        self._open = version = self._weights.open(_number_in(update_info))
        if self._switches["check"]:
            cast = self._switches["cast"]
            self._reads = dry_run(self.model, self.model_config, version.tensors, cast=cast)
        else:
            self._reads = {name: Read.whole(it.shape) for name, it in version.tensors.items()}
        if self._copy is not None:
            self._copy.load(version, self._reads)
        return Prepared(version.info.version, self._reads, self._switches["keep_caches"])

    def abandon(self) -> None:
        """Let the store free the version that `prepare` has opened."""
        version, self._open = self._open, None
        if version is not None:
            version.close()

    def receive_weights(self, update_info: object) -> None:
        try:
            # A framework that calls the workers itself has not had the engine prepare them.
            if self._open is None:
                self.prepare(update_info)
            assert self._open is not None
            reload(self.model, self.model_config, fetch(self._open, self._reads, self._copy))
        finally:
            self.abandon()

    def update_weights(self, update_info: object) -> None:
        self.receive_weights(update_info)
        # vLLM's own method also synchronizes on a CPU, where that raises.
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def shutdown(self) -> None:
        self.abandon()
        if self._weights is not None:
            self._weights.close()
        self._weights = self._copy = None
