"""Images: their KV blocks, and their encoder outputs through `EncoderConnector`."""

import random

import pytest
from engines import LONG_WAITS, connector, sampling
from models import IMAGE_SIZE, IMAGE_TOKEN, prompt
from nodes import Node, eventually
from PIL import Image

from tensortier import Client

SETTINGS = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 2}}


def with_images(*seeds, text=1):
    size = (IMAGE_SIZE, IMAGE_SIZE)
    images = [
        Image.frombytes("RGB", size, random.Random(each).randbytes(3 * IMAGE_SIZE**2))
        for each in seeds
    ]
    tokens = prompt(text, 40) + [IMAGE_TOKEN] * len(images) + prompt(text + 1, 40)
    return {"prompt_token_ids": tokens, "multi_modal_data": {"image": images}}


def encoder_connector(address, role="ec_both", **options):
    return {
        "ec_connector": "EncoderConnector",
        "ec_connector_module_path": "tensortier.vllm",
        "ec_role": role,
        "ec_connector_extra_config": LONG_WAITS | {"address": address, **options},
    }


def count_encodings(model):
    model.encoded = 0

    def count(module, inputs, outputs):
        model.encoded += len(outputs)

    model.multi_modal_projector.register_forward_hook(count)


def train(model):
    model.multi_modal_projector.linear_2.bias.data += 1


def encoded(engine):
    return engine.call(lambda llm: llm.apply_model(lambda model: model.encoded))[0]


@pytest.fixture(scope="module")
def plain(model, start_shared):
    return start_shared(model("images"), enable_prefix_caching=False, **SETTINGS)


@pytest.fixture
def start_counting(model, start):
    def start_counting(*configs):
        engines = [start(model("images"), wait=False, **SETTINGS, **each) for each in configs]
        for engine in engines:
            engine.receive()
            engine.call(lambda llm: llm.apply_model(count_encodings))
        return engines

    return start_counting


def test_blocks_with_an_image_hit_only_for_that_image(model, start, plain, node, namespace):
    config = connector(node.address, namespace=namespace)
    engine = start(model("images"), kv_transfer_config=config, **SETTINGS)
    engine.run(with_images(1))
    assert not plain.run(with_images(1)).matches(plain.run(with_images(2)))
    for seed, cached in (1, 128), (2, 32):
        output = engine.run_alone(with_images(seed))
        assert output.cached == cached and output.matches(plain.run(with_images(seed)))

    # vLLM keeps its encoder's old output for the first image, unless that cache is reset too.
    engine.call(lambda llm: llm.apply_model(train))
    cached = [engine.run_alone(with_images(seed, text=7)).cached for seed in (1, 1, 3, 3)]
    assert cached == [0, 0, 0, 128]


def test_an_image_is_encoded_once_in_a_cluster_and_again_for_new_weights(start_counting, plain):
    with Node("--dram", "16MiB") as node, Client(node.address, "embeddings") as store:
        config = {"ec_transfer_config": encoder_connector(node.address, lookup_deadline=3)}
        first, second = start_counting(config, config)
        first.run(with_images(1))
        eventually(store.list_keys)
        request = with_images(1, 2, text=5)
        assert second.run(request).matches(plain.run(request))
        assert (encoded(first), encoded(second)) == (1, 1)
        eventually(lambda: len(store.list_keys()) == 2)

        first.call(lambda llm: llm.apply_model(train))
        assert not first.run(with_images(2)).matches(plain.run(with_images(2)))
        assert encoded(first) == 2
        with node.paused():
            assert second.run(with_images(3)).matches(plain.run(with_images(3)))
    assert second.run(with_images(4)).matches(plain.run(with_images(4)))


def test_an_engine_that_only_encodes_hands_its_outputs_to_prefill(
    start_counting, plain, node, namespace
):
    def encode(llm):
        [answer] = llm.generate(with_images(1, 2), sampling(logprobs=None), use_tqdm=False)
        return len(answer.ec_transfer_params or {})

    encoder, prefill = start_counting(
        {"ec_transfer_config": encoder_connector(node.address, "ec_producer", namespace=namespace)},
        {
            "ec_transfer_config": encoder_connector(
                node.address, "ec_consumer", namespace=namespace
            ),
            "kv_transfer_config": connector(node.address, namespace=f"{namespace}-kv"),
        },
    )
    assert encoder.call(encode) == 2
    with Client(node.address, namespace) as store:
        # The encoder has these outputs itself, and must notice that the store has lost them.
        store.clear()
        encoder.call(encode)
    assert prefill.run(with_images(1, 2)).matches(plain.run(with_images(1, 2)))
    assert (encoded(encoder), encoded(prefill)) == (2, 0)
    with Client(node.address, namespace) as store:
        store.clear()
        encoder.call(lambda llm: llm.apply_model(train))
        assert encoder.call(encode) == 0 and store.list_keys() == []
