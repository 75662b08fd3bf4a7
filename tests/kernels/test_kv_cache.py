import contextlib
import copy
import random

import pytest
import torch
from support.kernels import DEVICE, generator, kernel

from floorline import ops
from floorline.kernels.case_types import normal
from floorline.measure.compare import same_bits

HEADS, SIZE = 3, 10
NAN, INF = float("nan"), float("inf")

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, as the interpreter meets NaN


@pytest.fixture(params=["kernel", "reference"])
def _either(request):
    with kernel() if request.param == "kernel" else ops.use("reference"):
        yield


either = pytest.mark.usefixtures("_either")


def make(batch, capacity=256, dtype=torch.bfloat16, heads=HEADS, size=SIZE):
    return ops.Int8KVCache(batch, capacity, heads, size, dtype=dtype, device=DEVICE)


def tokens(batch, count, seed=0, dtype=torch.bfloat16, heads=HEADS, size=SIZE):
    """Draw keys and values, whose tokens differ widely in size."""
    source = generator(seed)
    return (normal((2, batch, count, heads, size), source) * normal((2, batch, count, 1, 1), source).exp()).to(dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def held(cache, b):
    """Return the codes and each code's scale, as [2, tokens, heads, size]."""
    length = int(cache.seq_lens[b])
    scales = torch.stack([cache.k_scale[b], cache.v_scale[b]])[:, torch.arange(length, device=DEVICE) // 64]
    return torch.stack([cache.k_codes[b, :length], cache.v_codes[b, :length]]), scales.float()


def steps_off(cache, b, history):
    codes, scales = held(cache, b)
    return ((codes * scales - history.float()).abs() / scales).max().item()


def holds_exactly(cache, b, history):
    """Return whether each block is what `quantize_kv` makes of its tokens, with the scales rounded up to bf16."""
    codes, scales = held(cache, b)
    same = codes.shape == history.shape
    for side in range(2):
        for start in range(0, history.shape[1], 64):
            block = history[side, start : start + 64].flatten(1).cpu()
            with ops.use("reference"):
                exact = ops.quantize_kv(block)[1]
                nearest = exact.bfloat16()
                scale = torch.where(nearest < exact, nearest.nextafter(nearest * 2), nearest).float()
                wanted = ops.quantize_kv(block, scale)[0]
            same = same and torch.equal(scales[side, start].flatten().cpu(), scale)
            same = same and torch.equal(codes[side, start : start + 64].flatten(1).cpu(), wanted)
    return same


def state(cache):
    return [value.clone() for value in vars(cache).values()]


def unchanged(cache, before):
    return all(same_bits(a, b) for a, b in zip(state(cache), before, strict=True))


def test_a_trimmed_cache_goes_on_as_if_the_oldest_blocks_had_never_come():
    cache, history, lengths = make(3), tokens(3, 230), (200, 150, 70)
    cache.append(*history[:, :, :200], ints(*lengths))
    trimmed = cache.trimmed(ints(2, 1, 5), 128)
    assert (trimmed.capacity, trimmed.nbytes) == (128, make(3, 128).nbytes)
    trimmed.rollback(3)
    trimmed.append(*history[:, :, 197:])
    for b, start in enumerate((128, 50 + 64, 130 + 64)):
        assert holds_exactly(trimmed, b, history[:, b, start:])
    assert (cache.seq_lens.tolist(), trimmed.dropped.tolist()) == ([*lengths], [0, 0, 0])
    assert cache.trimmed(1, 64).dropped.tolist() == [72, 22, 0]


@either
@pytest.mark.parametrize("seed", range(4))
def test_the_contents_depend_only_on_the_tokens_held(seed):
    """That holds through ragged appends, rollbacks of up to 8 and resets."""
    rng, dtype = random.Random(seed), (torch.bfloat16, torch.float16)[seed % 2]
    cache, histories = make(2, 448, dtype), [tokens(1, 0, dtype=dtype)[:, 0]] * 2
    for step in range(14):
        count = rng.choice([1, 1, 2, 8, 55, 63, 64, 65, 140])
        new, counts = tokens(2, count, 100 * seed + step, dtype), [rng.choice([count, rng.randint(1, count)]), count]
        for b in range(2):
            if histories[b].shape[1] + count > 448:
                cache[b].reset()
                histories[b] = histories[b][:, :0]
            histories[b] = torch.cat([histories[b], new[:, b, count - counts[b] :]], 1)
        new[:, 0, : count - counts[0]] = 6e4
        cache.append(*new, ints(*counts))
        assert all(holds_exactly(cache, b, histories[b]) for b in range(2)), step
        back = [rng.randint(0, each if each <= 8 else 0) for each in counts]
        cache.rollback(ints(*back))
        histories = [history[:, : history.shape[1] - n] for history, n in zip(histories, back, strict=True)]


@either
@pytest.mark.parametrize("length", [64, 65, 70, 71, 72, 135])
def test_a_rollback_of_8_into_a_closed_block_leaves_no_trace(length):
    cache, history = make(1), tokens(1, length)
    rejected = history.clone()
    rejected[:, :, -8:] = 1000
    cache.append(*rejected)
    cache.rollback(8)
    cache.append(*history[:, :, -8:-7])
    assert holds_exactly(cache, 0, history[:, 0, :-7])


def test_a_deep_rollback_rounds_one_block_once_more():
    history, caches = tokens(1, 250), []
    for scope in (kernel(), ops.use("reference")):
        caches.append(cache := make(1))
        with scope:
            cache.append(*history[:, :, :150])
            first_scales = held(cache, 0)[1]
            cache.rollback(50)  # of the block from 64, the ring has lost the tokens before 78
            for position in range(100, 104):
                cache.append(*history[:, :, position : position + 1])
        codes, scales = held(cache, 0)
        error = (codes * scales - history[:, 0, :104].float()).abs()
        assert (error[:, 78:] <= 0.501 * scales[:, 78:]).all()
        # Half a step each time, and the restored value's rounding to bf16.
        assert (error <= 0.501 * (first_scales[:, :104] + scales) + history[:, 0, :104].abs() / 255).all()
    assert unchanged(caches[0], state(caches[1]))


@either
def test_restored_tokens_stay_finite_at_the_top_of_the_range():
    cache, history = make(1, dtype=torch.float16), torch.full_like(tokens(1, 200, dtype=torch.float16), 65504)
    cache.append(*history)
    cache.rollback(190)
    cache.append(*history[:, :, :1] * 0)
    history[:, :, 10] = 0
    assert holds_exactly(cache, 0, history[:, 0, :11])


@either
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("capacity", [128, pytest.param(8192, marks=pytest.mark.gpu)])  # unsplit, and split
def test_attention_over_the_largest_values_is_finite(dtype, capacity):
    top, cache = torch.finfo(dtype).max, make(2, capacity, dtype, heads=1, size=64)
    k = normal((2, capacity, 1, 64), generator()).to(dtype)
    q, v = k[:, :2].clone(), (top * k[:, :1].sign()).expand_as(k)
    k[..., 0], q[..., 0] = top, 0
    cache.append(k, v, ints(capacity, 2))
    torch.testing.assert_close(cache.attend(q), v[:, :2], rtol=0.01, atol=0)
    cache.v_scale.mul_(2)  # a mean that really is out of range
    assert not cache.attend(q).isfinite().any()


@either
def test_nothing_decays_when_later_tokens_outgrow_early_ones():
    growth = torch.logspace(-3, 3, 70, device=DEVICE)[:, None, None]
    cache, history = make(1), (tokens(1, 70).float() * growth).bfloat16()
    for position in range(0, 70, 2):
        cache.append(*history[:, :, position : position + 2])
    assert steps_off(cache, 0, history[:, 0]) <= 0.501


@either
def test_zeros_nan_infinity_and_an_outlier():
    cache, history = make(1), tokens(1, 130)
    history[:, 0, :, 0, 0] = 0
    history[:, 0, 70, 0, 1:5] = torch.tensor([NAN, INF, -INF, 1e30], device=DEVICE)
    cache.append(*history[:, :, :71])
    cache.append(*history[:, :, 71:])
    codes, scales = held(cache, 0)
    assert codes[:, 70, 0, :5].tolist() == [[0, 0, 127, -128, 127]] * 2
    assert (scales > 1e3).nonzero()[:, 1:].unique(dim=0).tolist() == [[position, 0, 4] for position in range(64, 128)]
    assert holds_exactly(cache, 0, history[:, 0])


@either
def test_a_full_sequence_refuses_and_counts_while_others_go_on():
    cache, history = make(2, 60), tokens(2, 64)
    assert cache.capacity == 64
    cache.append(*history[:, :, :62], ints(62, 10))
    before = state(cache[0])[:-1]  # all but `dropped`
    cache.append(*tokens(2, 3, 1))
    assert (cache.seq_lens.tolist(), cache.dropped.tolist()) == ([62, 13], [3, 0])
    assert all(same_bits(a, b) for a, b in zip(state(cache[0])[:-1], before, strict=True))
    cache.append(*history[:, :, 62:])
    cache.dropped[0] = 2**31 - 2
    cache.append(*history[:, :, 62:])
    assert (cache.seq_lens.tolist(), cache.dropped.tolist()) == ([64, 17], [2**31 - 1, 0])
    assert holds_exactly(cache, 0, history[:, 0])
    cache[0].reset()
    assert (cache.seq_lens.tolist(), cache.dropped.tolist()) == ([0, 17], [0, 0])


@either
@pytest.mark.parametrize("size", [SIZE, pytest.param(128, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("capacity", [64, pytest.param(4096, marks=pytest.mark.gpu)])  # unsplit, and split
def test_a_sequence_that_lost_tokens_gets_nan_until_it_is_reset(capacity, size):
    cache, new = make(3, capacity, heads=1, size=size), tokens(3, capacity + 1, heads=1, size=size)
    options = {"q": new[0, :, :2], "return_lse": True}

    def spoiled(cache, **more):
        results = torch.cat([each.flatten(1) for each in cache.attend(**options, **more)], 1).isnan()
        assert torch.equal(results.any(1), results.all(1))
        return results.all(1).tolist()

    cache.append(*new, ints(capacity, 5, 0))
    before = cache.attend(**options)
    assert spoiled(cache) == [False] * 3
    cache.append(*new, ints(1, 0, capacity + 1))  # the last holds no token at all
    assert spoiled(cache) == spoiled(cache, window=1, sink=new[0, 0, 0, :, 0]) == [True, False, True]
    assert all(same_bits(a[1], b[1]) for a, b in zip(cache.attend(**options), before, strict=True))
    cache.rollback(3)
    cache.append(*new[:, :, :2])
    assert spoiled(cache) == spoiled(cache.grown(2 * capacity)) == [True, False, True]
    assert spoiled(cache[ints(1, 2, 0)]) == [False, True, True]
    cache[0].reset()
    cache.append(*new[:, :, :2])
    assert spoiled(cache) == [False, False, True]


@either
def test_wild_counts_and_lengths_stay_inside_their_sequence():
    cache, new = make(6, 64), tokens(4, 5)
    inner = cache[1:5]
    inner.seq_lens.copy_(ints(0, 0, -(2**31), 2**31 - 1))
    inner.append(*new, torch.tensor([-3, 2**40, 5, 5], device=DEVICE))
    assert (inner.seq_lens.tolist(), inner.dropped.tolist()) == ([0, 5, 5, 2**31 - 1], [0, 0, 0, 5])
    assert holds_exactly(inner, 1, new[:, 1]) and holds_exactly(inner, 2, new[:, 2])
    assert not any(t.any() for b in (0, 1, 5) for t in state(cache[b]))


@either
def test_empty_appends_change_nothing():
    cache = make(2)
    cache.append(*tokens(2, 5))
    before = state(cache)
    cache.append(*tokens(2, 0))
    cache.append(*tokens(2, 3), ints(0, 0))
    make(0).append(*tokens(0, 3))
    assert unchanged(cache, before)


@either
@pytest.mark.parametrize(("heads", "size"), [(1, 2), (5, 96), (8, 128)])
def test_views_of_projections_are_read_in_place(heads, size):
    cache, history = make(2, heads=heads, size=size), tokens(2, 67, heads=heads, size=size)
    k = history[0].transpose(1, 2).contiguous().transpose(1, 2)
    v = torch.nn.functional.pad(history[1], (1, 2), value=NAN)[..., 1:-2]
    cache.append(k, v)
    assert all(holds_exactly(cache, b, history[:, b]) for b in range(2))


def test_selecting_and_growing_carry_the_open_block():
    cache, history = make(3, 128), tokens(3, 200)
    cache.append(*history[:, :, :100])
    before, order = state(cache), torch.tensor([2, 2, 0, 1], device=DEVICE)
    other = cache[order].grown(200)
    other.append(*history[:, order, 100:])
    assert all(holds_exactly(other, b, history[:, source]) for b, source in enumerate(order.tolist()))
    assert unchanged(cache, before)
    cache[-1].rollback(1000)
    assert cache.seq_lens.tolist() == [100, 100, 0]


@pytest.mark.parametrize("options", [{}, {"window": 20, "sm_scale": 0.05}])
def test_attention_is_close_to_that_over_the_original_tokens(options):
    k, v, q = (normal((2, 150, heads, 32), generator(seed)).bfloat16() for seed, heads in enumerate((2, 2, 4)))
    cache = make(2, heads=2, size=32)
    with kernel():
        cache.append(k, v, ints(150, 70))
        got = cache.attend(q[:, -3:], **options).float()
    k[1], v[1] = k[1].roll(70, 0), v[1].roll(70, 0)
    with ops.use("reference"):
        wanted = ops.gqa_decode(q[:, -3:], k, v, ints(150, 70), **options).float()
    assert 0 < ((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max() < 0.02  # a step is 2% of a typical value


@pytest.mark.parametrize("capacity", [4096, 4097, 32768])
def test_memory_beside_fp32_and_bf16(capacity):
    cache = ops.Int8KVCache(2, capacity, 8, 128, device="meta")
    assert cache.nbytes == sum(t.nbytes for t in vars(cache).values())
    elements = 2 * cache.k_codes.numel()
    assert cache.nbytes <= 0.27 * 4 * elements == 0.54 * 2 * elements


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_a_step_compiles_whole(backend):
    def step(cache, k, v, q):
        cache.append(k, v)
        result = cache.attend(q)
        cache.rollback(1)
        return result

    torch._dynamo.reset()
    compiled, ours, eager = torch.compile(step, fullgraph=True, backend=backend), make(2), make(2)
    for seed in range(2):
        k, v = tokens(2, 3, seed)
        assert same_bits(compiled(ours, k, v, -k), step(eager, k, v, -k))
    assert ours.seq_lens.tolist() == [4, 4] and unchanged(ours, state(eager))


@pytest.mark.gpu
def test_a_step_replays_in_a_graph_and_append_neither_syncs_nor_allocates():
    cache, history = make(2, heads=2, size=128), tokens(2, 140, heads=2, size=128)
    new, eager, graph = history[:, :, :1].clone(), copy.deepcopy(cache), torch.cuda.CUDAGraph()
    ops.warmup(lambda: (cache.append(*new), cache.attend(new[0])))
    with torch.cuda.graph(graph):
        cache.append(*new)
        got = cache.attend(new[0])
    for position in range(140):
        new.copy_(history[:, :, position : position + 1])
        graph.replay()
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        with contextlib.ExitStack() as stack:
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
            torch.cuda.set_sync_debug_mode("error")
            eager.append(*new)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
        assert same_bits(got, eager.attend(new[0]))
    assert all(holds_exactly(cache, b, history[:, b]) for b in range(2))


@pytest.mark.gpu
def test_a_graph_shows_a_sequence_that_fills_up_and_its_reset():
    cache, graph = make(2, 64, heads=2, size=128), torch.cuda.CUDAGraph()
    new = tokens(2, 1, heads=2, size=128)
    cache.append(*tokens(2, 63, heads=2, size=128), ints(63, 1))
    ops.warmup(lambda: (cache.append(*new), cache.attend(new[0])))
    with torch.cuda.graph(graph):
        cache.append(*new)
        got = cache.attend(new[0])

    def step():
        graph.replay()
        return got.isnan().flatten(1).all(1).tolist()

    assert [step() for _ in range(3)] == [[False, False], [True, False], [True, False]]
    cache[0].reset()
    assert step() == [False, False] and got.isfinite().all()


@pytest.mark.gpu
def test_a_cache_of_more_than_2_to_the_31_codes():
    cache, history = make(3, 2**20, heads=8, size=128), tokens(3, 70, heads=8, size=128)
    cache.append(*history)
    assert holds_exactly(cache, 2, history[:, 2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c, k, v: c.append(k.float(), v), "k: dtype must be bfloat16, got float32"),
        (lambda c, k, v: c.append(k[:, 0], v), r"k: shape must be \[2, T, 3, 10\]"),
        (lambda c, k, v: c.append(k, v[:, :1]), "v: shape must be"),
        (lambda c, k, v: c.append(k, None), "v: must be a dense torch.Tensor"),
        (lambda c, k, v: c.append(k.to("meta"), v), "k: is on meta, but the cache is on"),
        (lambda c, k, v: c.append(k, v, ints(1)), r"counts: shape must be \[2\]"),
        (lambda c, k, v: c.append(*tokens(2, 65)), "k: 65 tokens cannot fit in a cache with capacity 64"),
        (lambda c, k, v: c.rollback(-1), "counts: must be from 0"),
        (lambda c, k, v: c.rollback(ints(1)), r"counts: must be \[2\] on"),
        (lambda c, k, v: c.rollback(ints(1, 1).float()), "counts: dtype must be int32 or int64"),
        (lambda c, k, v: c[2], "sequence 2 is outside a cache of 2"),
        (lambda c, k, v: c[::2], "a slice with step 1"),
        (lambda c, k, v: c.grown(10), "capacity: must be from 64"),
        (lambda c, k, v: make(1, 0), "capacity: must be from 1"),
        (lambda c, k, v: make(1.0), "batch: must be a whole number"),
        (lambda c, k, v: make(1, size=7), "head_size: must be even"),
        (lambda c, k, v: make(1, dtype=torch.float32), "dtype: must be torch.bfloat16 or torch.float16"),
    ],
)
def test_a_bad_call_names_the_cause_and_changes_nothing(call, message):
    cache, new = make(2, 64), tokens(2, 4)
    cache.append(*new)
    before = state(cache)
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        call(cache, *new)
    assert unchanged(cache, before)


@either
def test_a_chunk_attends_as_its_tokens_do_one_at_a_time():
    cache, q = make(2), normal((2, 20, HEADS, SIZE), generator()).bfloat16()
    cache.append(*tokens(2, 90))
    output, lse = cache.attend(q, out=(given := torch.empty_like(q)), window=50, return_lse=True)
    packed = cache.attend(torch.cat([q[0, -3:], q[1]]), cu_seqlens=ints(0, 3, 23), window=50)
    assert torch.equal(output, given)
    torch.testing.assert_close(packed, torch.cat([output[0, -3:], output[1]]), rtol=0.02, atol=0.02)
    for token in (19, 0):
        cache.rollback(19 - token)
        alone = cache.attend(q[:, token], window=50, return_lse=True)
        torch.testing.assert_close(alone, (output[:, token], lse[:, token]), rtol=0.02, atol=0.05)
    with pytest.raises(ValueError, match=r"^out: .*contiguous"):
        cache.attend(q[:, :9], out=given[:, :9])
