"""Puts and checks values whose key is one letter, which also seeds the value's random bytes."""

from devices import MIB, random_tensor, tensor_bytes

from tensortier import Status


def tiers(client, keys):
    """Return a string with the first letter of each key's tier, or "-" for a miss."""
    return "".join(stat.tier[0] if stat else "-" for stat in client.batch_stat(list(keys)))


def put(client, gpu, keys, size=MIB):
    """Put a CUDA tensor under each letter of `keys`."""
    values = [gpu.random_tensor(size, seed=ord(key)) for key in keys]
    assert client.batch_put(list(keys), values) == [Status.OK] * len(keys)


def check(client, gpu, keys, size=MIB, device="cuda"):
    """Get each letter of `keys` onto `device`, and assert that it has the bytes from `put`."""
    found = client.batch_get(list(keys), device=device)
    read = gpu.read if device else tensor_bytes
    assert list(map(read, found)) == [
        tensor_bytes(random_tensor(size, seed=ord(key))) for key in keys
    ]
