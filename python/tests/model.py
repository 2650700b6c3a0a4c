"""Seeded random calls through a real client and node, checked against a plain map.

TENSORTIER_TEST_SEEDS and TENSORTIER_TEST_STEPS say how many runs there are, and how long each is.
"""

import math
import os
import random
import signal
import time
from collections import Counter
from contextlib import ExitStack
from typing import NamedTuple

from nodes import S3_CREDENTIALS, Node, eventually, free_address

from tensortier import Client, Status

SEEDS = range(int(os.environ.get("TENSORTIER_TEST_SEEDS", 1)))
STEPS = int(os.environ.get("TENSORTIER_TEST_STEPS", 400))
KEYS = [f"key-{number}" for number in range(48)]
SIZES = [0, 1, 255, 4096, 4097, 40_000, 131_072, 300_000, 600_001, 1_100_000]
FILES = "file.paths = 'data'\nfile.capacity = '128MiB'\n"
GPU = "gpu.capacity = '2MiB'\n"
TTL = 0.02
# A restarted node derives its expiry times from the wall clock again, which shifts them a little.
CLOCK_SLACK = 0.05
SENTINEL = b"\xa5"


class Version(NamedTuple):
    """A value that a key may have."""

    content: bytes
    # The value expires between these two times.
    earliest: float = math.inf
    latest: float = math.inf

    def __repr__(self):
        return f"{len(self.content)} bytes from {self.content[:4].hex()}"


class HostMemory:
    """Makes and accesses the model's buffers. `devices.DeviceMemory` is the GPU equivalent."""

    def upload(self, content):
        return bytearray(content)

    def read(self, buffer):
        return bytes(buffer)

    def overwrite(self, buffer, content):
        buffer[:] = content


class Model(ExitStack):
    """Runs random calls on a node, and checks each result against what the node may contain.

    `possible` has the set of versions that each key may have, with `None` for absent. A set has
    several members only after a cancellation, a crash or a ttl, or if a cache may have evicted the
    key. Each result narrows the set, and the test fails if the set becomes empty.

    In a cache, only the keys that end in 7 are put with a ttl.
    """

    def __init__(self, directory, settings, transport, kind, seed, memory=None, environment=None):
        super().__init__()
        self.config = directory / "node.toml"
        self.environment = environment
        self.config.write_text("dram.capacity = '4MiB'\n" + settings)
        self.transport = transport
        self.kind = kind
        self.namespace = f"{transport}-{kind}-{seed}"
        self.has_files = "file." in settings
        self.has_objects = "object." in settings
        self.random = random.Random(self.namespace)
        self.memory = memory or HostMemory()
        self.possible = {key: {None} for key in KEYS}
        self.pins = Counter()
        self.durable = set()
        self.generation = 0
        # `untouched` has views, and the buffers of cancelled gets, each with the bytes that it must
        # keep.
        self.untouched = []
        self.tiers_seen = set()
        self.verified = 0
        self.start()

    def start(self):
        self.node = self.enter_context(Node("--config", self.config, environment=self.environment))
        options = {
            "transport": self.transport,
            "timeout": 120,
            "verify": self.random.random() < 0.5,
        }
        self.client = self.enter_context(
            Client(self.node.address, self.namespace, self.kind, **options)
        )

    def run(self, steps=STEPS):
        weights = {
            self.put: 60, self.get: 20, self.get_into: 20, self.view: 10, self.stat: 10,
            self.pin: 6, self.unpin: 10, self.remove: 8, self.list_keys: 4,
            self.cancel_put: 8, self.cancel_get: 8, self.clear: 1, self.restart: 1,
        }  # fmt: skip
        self.fill()
        for step in self.random.choices(list(weights), list(weights.values()), k=steps):
            self.began = time.monotonic()
            step(self.random.sample(KEYS, self.random.randint(1, 6)))
            self.check_untouched(keep=2)
        self.get(KEYS)
        self.check_untouched(keep=0)
        assert self.verified > steps / 10, "too few gets found a value"
        self.client.clear()
        eventually(lambda: self.node.stats()["tiers"]["dram"]["used_bytes"] == 0)
        assert self.node.stats()["pins"] == 0

    def fill(self):
        """Put more than DRAM holds, so that the slower tiers are in use from the first step."""
        for at in range(0, len(KEYS), 2):
            self.began = time.monotonic()
            self.write(KEYS[at : at + 2], with_ttl=False)
            # A cache drops values that it has not yet written to a slower tier, so wait for the
            # writes. In a retained namespace the put itself waits.
            eventually(lambda: self.kind == "retained" or not self.pending_tiers())
        self.began = time.monotonic()
        self.stat(KEYS)

    def pending_tiers(self):
        tiers = self.node.stats()["tiers"]
        return {name for name, tier in tiers.items() if tier["pending_objects"]}

    def check_untouched(self, keep):
        while len(self.untouched) > keep:
            read, buffer, expected = self.untouched.pop(0)
            assert read(buffer) == expected, "memory changed after its call had returned"

    def observe(self, key, what, matches):
        """Keep only the versions of `key` that `matches` accepts. `what` describes the result."""
        versions = self.possible[key]
        now = time.monotonic()
        evictable = self.kind == "cache" and not self.pins[key]
        if evictable or any(version and version.earliest <= now for version in versions):
            versions = versions | {None}
        unexpired = {version for version in versions if not version or self.began <= version.latest}
        self.possible[key] = set(filter(matches, unexpired))
        assert self.possible[key], f"{key}: {what}, but the model has {unexpired}"
        if self.possible[key] == {None}:
            del self.pins[key]
            # An upload to S3 may be in flight, after which the value is visible again.
            self.possible[key] |= unexpired if self.has_objects else set()

    def observe_presence(self, key, present):
        self.observe(key, f"present is {present}", lambda version: bool(version) == present)

    def observe_content(self, key, content):
        if content is None:
            return self.observe_presence(key, False)
        self.observe(key, Version(content), lambda version: version and version.content == content)
        self.verified += 1

    def new_content(self, key):
        # In a cache, every put of a key must have the same bytes until the next clear.
        source = random.Random(f"{key} {self.generation}") if self.kind == "cache" else self.random
        return source.randbytes(source.choice(SIZES))

    def version(self, content, ttl):
        ends = self.began + ttl - CLOCK_SLACK, time.monotonic() + ttl + CLOCK_SLACK
        return Version(content, *ends)

    def before_overwrite(self, key):
        """Pins and durability survive an overwrite, unless the old value may be gone already."""
        if any(not old or old.earliest < math.inf for old in self.possible[key]):
            self.durable.discard(key)
            del self.pins[key]

    def put(self, keys):
        self.write(keys, with_ttl=self.random.random() < 0.15)

    def write(self, keys, with_ttl):
        if self.kind == "cache":
            keys = [key for key in keys if key.endswith("7") == with_ttl]
        if not self.has_files and (self.kind == "retained" or +self.pins):
            self.check_untouched(keep=0)  # A view's pages could make the put wait.
        durable = self.has_files and self.random.random() < 0.2
        contents = [self.new_content(key) for key in keys]
        values = [self.memory.upload(content) for content in contents]
        statuses = self.client.batch_put(
            keys, values, TTL if with_ttl else None, durable=durable, check=False
        )
        for key, content, status in zip(keys, contents, statuses, strict=True):
            version = self.version(content, TTL) if with_ttl else Version(content)
            if status is Status.OK:
                if self.kind == "cache" and not self.has_objects:
                    self.observe_presence(key, False)
                self.before_overwrite(key)
                self.possible[key] = {version}
                self.durable |= {key} if durable else set()
            elif status is Status.EXISTS and self.kind == "cache":
                self.observe_presence(key, True)
                self.possible[key].add(version)
            else:
                assert status is Status.FULL

    def get(self, keys):
        for key, value in zip(keys, self.client.batch_get(keys), strict=True):
            plain = value is None or isinstance(value, bytes)
            self.observe_content(key, value if plain else value.numpy().tobytes())

    def buffer_for(self, key):
        sizes = sorted(len(version.content) for version in self.possible[key] if version)
        return self.memory.upload(SENTINEL * self.random.choice(sizes or SIZES))

    def get_into(self, keys):
        buffers = [self.buffer_for(key) for key in keys]
        statuses = self.client.batch_get_into(keys, buffers, check=False)
        for key, buffer, status in zip(keys, buffers, statuses, strict=True):
            content = self.memory.read(buffer)
            if status is Status.MISMATCH:
                assert content == SENTINEL * len(content)
                size = len(content)
                self.observe(key, status, lambda v, size=size: v and len(v.content) != size)
            else:
                assert status in (Status.OK, Status.NOT_FOUND)
                self.observe_content(key, content if status else None)

    def view(self, keys):
        for key, view in zip(keys, self.client.batch_view(keys), strict=True):
            self.observe_content(key, None if view is None else bytes(view))
            if view is not None:
                self.untouched.append((bytes, view, bytes(view)))

    def stat(self, keys):
        for key, stat in zip(keys, self.client.batch_stat(keys), strict=True):
            size = stat and stat.size
            self.observe(key, stat, lambda v, size=size: (v and len(v.content)) == size)
            self.tiers_seen |= {stat.tier} if stat else set()

    def list_keys(self, _):
        listed = {key.decode() for key in self.client.list_keys()}
        # Keys that are only in the bucket are not listed, so a key's absence proves nothing.
        for key in listed if self.has_objects else listed | set(KEYS):
            self.observe_presence(key, key in listed)

    def pin(self, keys):
        statuses = self.client.batch_pin(keys[:2], 3600, check=False)
        for key, status in zip(keys[:2], statuses, strict=True):
            assert status in (Status.OK, Status.NOT_FOUND, Status.FULL)
            self.observe_presence(key, status is not Status.NOT_FOUND)
            self.pins[key] += bool(status)

    def unpin(self, _):
        keys = sorted(+self.pins)[:2]
        for key, status in zip(keys, self.client.batch_unpin(keys), strict=True):
            self.observe_presence(key, bool(status))
            self.pins[key] -= bool(status)

    def remove(self, keys):
        for key, status in zip(keys, self.client.batch_remove(keys), strict=True):
            if not self.has_objects:
                self.observe_presence(key, bool(status))
            self.forget(key)

    def forget(self, key):
        self.possible[key] = {None}
        self.durable.discard(key)
        del self.pins[key]

    def clear(self, _):
        self.client.clear()
        self.generation += 1
        for key in KEYS:
            self.forget(key)

    def cancel(self, handle):
        for _ in range(self.random.choice([0, 1, 10, 100])):
            os.sched_yield()
        handle.cancel()

    def cancel_put(self, keys):
        keys = [key for key in keys if not key.endswith("7")]
        contents = [self.new_content(key) for key in keys]
        values = [self.memory.upload(content) for content in contents]
        self.cancel(self.client.submit_put(keys, values, check=False))
        for key, value, content in zip(keys, values, contents, strict=True):
            self.memory.overwrite(value, SENTINEL * len(content))
            self.before_overwrite(key)
            self.possible[key].add(Version(content))
        # A cancelled write applies before its client's next one, or never.
        self.client.remove("fence")

    def cancel_get(self, keys):
        buffers = [self.buffer_for(key) for key in keys]
        self.cancel(self.client.submit_get_into(keys, buffers, check=False))
        for buffer in buffers[-2:]:
            self.memory.overwrite(buffer, SENTINEL * len(buffer))
            self.untouched.append((self.memory.read, buffer, SENTINEL * len(buffer)))

    def restart(self, _):
        crash = self.random.random() < 0.5
        self.node.process.send_signal(signal.SIGKILL if crash else signal.SIGTERM)
        assert self.node.process.wait() == (-9 if crash else 0), self.node.log()
        self.close()
        self.pins.clear()
        for key in KEYS:
            if not self.has_files and not self.has_objects:
                self.forget(key)
            elif crash and self.kind == "cache" and self.has_files:
                # The key's removal may not have reached the disk.
                self.possible[key].add(Version(self.new_content(key), 0))
            elif crash and key not in self.durable:
                self.possible[key].add(None)
        self.start()


def run_with_object_tier(directory, endpoint, transport, seed, steps=STEPS):
    settings = f"object.endpoints = '{endpoint}'\nobject.bucket = 'test'\nobject.timeout = 60"
    # The setting must win over an endpoint that was exported for other programs.
    environment = S3_CREDENTIALS | {"AWS_ENDPOINT_URL_S3": f"http://{free_address()}"}
    with Model(directory, settings, transport, "cache", seed, environment=environment) as model:
        model.run(steps)
    assert "object" in model.tiers_seen
