"""One layer of an `Int8Cache`, driven as a model drives it: what it attends to, and the memory that it takes."""

import copy
import pickle
import random

import pytest
import torch
from support.kernels import DEVICE, generator
from torch.nn.functional import scaled_dot_product_attention as sdpa

transformers = pytest.importorskip("transformers")

from support.tiny_models import decode_calls, distance, tiny  # noqa: E402
from transformers.integrations.sdpa_attention import sdpa_attention_forward  # noqa: E402
from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask  # noqa: E402

from floorline.integrations.transformers import Int8Cache  # noqa: E402

HEADS, SIZE = 2, 16
SHARP = 0.02  # of the output's norm. One key more or less among 500 moves it by 0.04


def one_layer(window, **options):
    model = tiny("mistral", sliding_window=window, num_hidden_layers=1)
    return model, Int8Cache(model, **options)


def attend(model, cache, q, k, v, real):
    create = create_sliding_window_causal_mask if model.config.sliding_window else create_causal_mask
    mask = create(model.config, q[:, 0], real, cache)
    return sdpa_attention_forward(model.model.layers[0].self_attn, q, *cache.update(k, v, 0), mask)[0].transpose(1, 2)


def storage_bytes(cache):
    """Add up the storage behind all the tensors that a cache refers to."""
    found = {}

    class Walker(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, torch.Tensor):
                found[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
                return "tensor"

    Walker(type("Nowhere", (), {"write": len})()).dump(cache)
    return sum(found.values())


def counterpart_bytes(batch, length, window):
    """Return what transformers' own layer holds in 16 bits."""
    return 2 * 2 * batch * HEADS * SIZE * min(length, window - 1 if window else length)


@pytest.mark.parametrize(("window", "seed"), [(None, 0), (None, 1), (2, 2), (70, 3), (320, 4), (320, 5), (385, 6)])
def test_any_run_of_calls_attends_to_just_the_right_tokens(window, seed):
    """Values are 1 or -1 and attention is nearly even, so that rounding matters less than any one key."""
    (model, cache), draw, source = one_layer(window, capacity=1), random.Random(seed), generator(seed)
    kv, real = torch.empty(2, 3, HEADS, 0, SIZE, device=DEVICE), torch.empty(3, 0, dtype=torch.bool, device=DEVICE)
    for _ in range(60):
        tokens, event = draw.choice([1] * 8 + [2, 8, 9, 70, 130]), draw.randrange(16)
        new = torch.randn(2, 3, HEADS, tokens, SIZE, generator=source, device=DEVICE).sign()
        q = torch.randn(3, 2 * HEADS, tokens, SIZE, generator=source, device=DEVICE) / 8
        if event == 0 and real.shape[1] > 20:  # a row ended early
            real[draw.randrange(3), -draw.randint(1, 12) :] = False
        kv, real = torch.cat([kv, new], 3), torch.cat([real, real.new_ones(3, tokens)], 1)
        if event == 1 or real.shape[1] == tokens:  # padding, anywhere among the new tokens
            start = real.shape[1] - draw.randint(1, tokens)
            real[draw.randrange(3), start : start + draw.randint(1, tokens)] = False
        if event == 2:
            cache.activate_past_recording()
        with torch.inference_mode(draw.random() < 0.5), torch.no_grad():
            got = attend(model, cache, q, *new, real)

        positions = torch.arange(real.shape[1], device=DEVICE)
        age = positions[-tokens:, None] - positions
        mask = (age >= 0) & (age < (window or len(positions))) & real[:, None, None]
        wanted, queries = sdpa(q, *kv, mask, enable_gqa=True), real[:, -tokens:]
        assert distance(*(each.transpose(1, 2)[queries].flatten(1) for each in (got, wanted))) < SHARP

        if event == 2:
            end = real.shape[1] - draw.randint(0, tokens)
            cache.crop(end - real.shape[1])
            cache.layers[0].record_past = False
            kv, real = kv[:, :, :, :end], real[:, :end]
        elif event == 3:
            rows = torch.tensor(draw.choices(range(3), k=3), device=DEVICE)
            cache.reorder_cache(rows)
            kv, real = kv[:, rows], real[rows]
        elif event == 4:
            cache = pickle.loads(pickle.dumps(cache))
        assert cache.get_seq_length() == real.shape[1]
        assert real.shape[1] <= 256 or storage_bytes(cache) <= counterpart_bytes(3, real.shape[1], window)


@pytest.mark.parametrize("window", [None, 2, 128, 256, 319, 320, 321, 378, 379, 512])
def test_past_256_tokens_a_layer_never_takes_more_than_its_16_bit_counterpart(window):
    (_, cache), new = one_layer(window), torch.ones(1, HEADS, 3000, SIZE, device=DEVICE)
    for tokens in [257, *[1] * 8, *[7] * 60, 3000, *[1] * 8, *[8] * 10]:
        cache.update(new[:, :, :tokens], new[:, :, :tokens], 0)
        assert 0 < cache.nbytes == storage_bytes(cache) <= counterpart_bytes(1, cache.get_seq_length(), window)


def test_a_crop_gives_memory_back():
    (_, cache), new = one_layer(None), torch.ones(1, HEADS, 3000, SIZE, device=DEVICE)
    cache.update(new, new, 0)
    cache.crop(257 - 3000)
    assert storage_bytes(cache) <= counterpart_bytes(1, 257, None)


@pytest.mark.parametrize(("window", "share"), [(None, 0.54), (1024, 0.66)])
def test_the_capacity_asked_for_is_made_at_once_but_not_beyond_a_window(window, share):
    (_, cache), new = one_layer(window, capacity=8192), torch.ones(1, HEADS, 1, SIZE, device=DEVICE)
    cache.update(new, new, 0)
    assert 0.5 < cache.nbytes / counterpart_bytes(1, 8192, window) < share


def test_a_sliding_layer_reads_its_codes_and_rounds_no_token_twice():
    (model, cache), (_, whole) = one_layer(320), one_layer(None)
    k, v, q = torch.randn(3, 1, HEADS, 800, SIZE, generator=generator(), device=DEVICE)
    for each in (cache, whole):
        each.update(k[:, :, :400], v[:, :, :400], 0)
    with decode_calls() as calls:
        for start in range(400, 800, 8):
            new = slice(start, start + 8)
            attend(model, cache, q[:, :, new].repeat(1, 2, 1, 1), k[:, :, new], v[:, :, new], None)
            whole.update(k[:, :, new], v[:, :, new], 0)
    kept, all_keys = (each.update(k[:, :, :1], v[:, :, :1], 0)[0] for each in (cache, whole))
    assert calls.call_count == 50 and torch.equal(kept, all_keys[:, :, -320:])


@pytest.mark.parametrize(("window", "padded"), [(None, False), (None, True), (320, False)])
def test_a_later_chunk_makes_no_dequantised_copy(window, padded, monkeypatch):
    model, cache = one_layer(window)
    k, v, q = torch.randn(3, 2, HEADS, 500, SIZE, generator=generator(), device=DEVICE)
    k, v = k.sign(), v.sign()
    q, real = q.repeat(1, 2, 1, 1) / 8, torch.ones(2, 500, dtype=torch.bool, device=DEVICE)
    real[0, :7] = real[1, 350:380] = not padded
    attend(model, cache, q[:, :, :350], k[:, :, :350], v[:, :, :350], real[:, :350])
    monkeypatch.delattr(type(cache.layers[0].history), "dequantized")
    got = attend(model, cache, q[:, :, 350:], k[:, :, 350:], v[:, :, 350:], real)
    age = torch.arange(350, 500, device=DEVICE)[:, None] - torch.arange(500, device=DEVICE)
    wanted = sdpa(q[:, :, 350:], k, v, (age >= 0) & (age < (window or 500)) & real[:, None, None], enable_gqa=True)
    assert distance(*(each.transpose(1, 2)[real[:, 350:]].flatten(1) for each in (got, wanted))) < SHARP


def test_the_largest_fp16_number_stays_finite():
    (_, cache), new = one_layer(None), torch.full((1, HEADS, 1, SIZE), 65504, dtype=torch.float16, device=DEVICE)
    cache.update(new, -new, 0)
    keys, values = cache.update(new, -new, 0)
    assert torch.cat([keys, values]).abs().min() > 65000 and torch.stack([keys, values]).isfinite().all()


def test_keys_and_values_become_tensors_for_any_use_but_attention():
    (_, cache), new = one_layer(None), torch.randn(1, HEADS, 3, SIZE, generator=generator(), device=DEVICE)
    keys, values = copy.deepcopy(cache).update(new, 2 * new, 0)
    assert torch.equal(keys[:, :, None, :, :].expand(1, HEADS, 2, 3, SIZE).sum(2), values.contiguous())
    assert torch.equal(torch.cat(tensors=(keys, keys[..., :1, :]), dim=2), new[:, :, [0, 1, 2, 0]])
    assert torch.equal(sdpa(new, values, keys), sdpa(new, 2 * new, new))
    assert torch.equal(keys * 2, 4 * new - values) and torch.equal(-keys / 2, -0.5 * new)


def test_keys_used_again_after_attention_are_refused():
    (_, cache), new = one_layer(None), torch.ones(1, HEADS, 3, SIZE, device=DEVICE)
    keys, values = cache.update(new, new, 0)
    sdpa(new, keys, values)
    with pytest.raises(NotImplementedError, match="again after attending"):
        sdpa(new, keys, values)
