"""The digest by which the vLLM connector tells weights apart."""

import random

import torch

from tensortier._tensor_digest import digest_tensors


def digest(tensor, name="weight"):
    return digest_tensors([(name, tensor)])


def test_any_flipped_bit_or_swapped_pair_changes_the_digest():
    generator = random.Random(0)
    content = torch.frombuffer(bytearray(generator.randbytes(100_003)), dtype=torch.uint8)
    digests = {digest(content)}
    for place in [0, 100_002, *generator.sample(range(1, 100_002), 100)]:
        changed = content.clone()
        changed[place] ^= 1 << generator.randrange(8)
        digests.add(digest(changed))
    for distance in 1, 4093, 4094:
        changed = content.clone()
        words = changed[:100_000].view(torch.int64)
        words[[5, 5 + distance]] = words[[5 + distance, 5]]
        digests.add(digest(changed))
    assert len(digests) == 1 + 102 + 3


def test_the_name_dtype_and_shape_count_and_the_place_in_memory_does_not():
    weight = torch.randn(300, 200, generator=torch.Generator().manual_seed(0)).half()
    others = [weight, weight.view(torch.bfloat16), weight.view(200, 300), weight.t(), -weight]
    assert len({digest(weight, "other"), *map(digest, others)}) == 6
    shifted = torch.cat([weight.new_zeros(1), weight.flatten()])[1:].view(300, 200)
    assert digest(shifted) == digest(torch.nn.Parameter(weight)) == digest(weight)
    assert digest(torch.tensor(1.0)) != digest(torch.tensor(2.0)) != digest(torch.empty(0))
