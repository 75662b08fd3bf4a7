import functools
import itertools
import math
import random

import pytest
import torch
import triton
import triton.language as tl
from support.kernels import BUILTINS, DEVICE, faults, fenced, inputs_of, kernel
from support.kv_caches import CACHES, LAYOUTS, by_hand, draw_call, ints, normal, options_for

from floorline import ops
from floorline.hardware.device import H100
from floorline.kernels.case_types import case_of
from floorline.kernels.gqa_decode import balance
from floorline.kernels.gqa_decode import plan as planner
from floorline.kernels.gqa_decode.addressing import Lengths
from floorline.kernels.gqa_decode.plan import Plan
from floorline.kernels.lengths import split
from floorline.kernels.runtime.plan_choice import device_info
from floorline.kernels.runtime.planned_call import record_calls

DENSE, INT8, PAGED = "gqa_decode_h32_kv8_d128", "gqa_decode_int8_h32_kv8_d128", "gqa_paged_decode_h32_kv8_d128_ps1"
BY_ROW = "gqa_prefill_batched_h32_kv8_d128_ps16"  # whose tolerance judges each row by its own size
SPLIT, UNSPLIT = Plan("triton", 64, 4, 2, programs=64), Plan("triton", 64, 4, 2, programs=1)
BALANCED = Plan("triton", 64, 4, 2, programs=14, longest_first=True)
STREAMING = [Plan("hopper", 16, 4, 2, programs=64), Plan("hopper", 16, 4, 2, programs=64, longest_first=True)]
DIRECT = [Plan("hopper", 16, 4, 1, programs=64), Plan("hopper", 32, 8, 1, programs=1, channels=32)]


def scenario(seed):
    """Draw a way of calling the op, and what it should give."""
    rng = random.Random(seed)
    lengths = [rng.choice([0, 1, 2, 63, 64, 65]), rng.randint(100, 380), rng.randint(1, 380)]
    tokens, size = rng.choice([1, 1, 3, 8]), rng.choice([64, 128, 128, 256, 40])
    layout, kind = LAYOUTS[seed % 3], CACHES[seed // 3 % 3]
    arguments, results = draw_call(rng, layout, kind, lengths, [tokens] * 3, size, options_for(seed))
    arguments["q"] = arguments["q"].unflatten(0, (3, tokens))
    return arguments, [each.unflatten(0, (3, tokens)) for each in results]


def plan_for(arguments, turn):
    """Take turns among the kernels that can run here, with and without splits and cuts."""
    plans = [SPLIT, UNSPLIT, BALANCED]
    call = record_calls(functools.partial(ops.gqa_decode, **arguments), dry=True)[0]
    if call.implementation == "hopper":
        plans = [*STREAMING, *(DIRECT if planner.suits_direct(call.problem) else [call.plan]), BALANCED]
    return plans[turn % len(plans)]


@pytest.fixture
def _short_pieces(monkeypatch):
    monkeypatch.setattr(planner, "LEAST_PIECE_BYTES", 2**12)


@pytest.mark.usefixtures("_short_pieces")
@pytest.mark.parametrize("seed", range(24 if DEVICE.type == "cuda" else 13))
def test_every_way_of_calling_matches_a_query_at_a_time(seed):
    arguments, (output, lse) = scenario(seed)
    for scope in (ops.use("reference"), kernel(plan_for(arguments, seed + seed // 3))):
        with scope:
            got = ops.gqa_decode(**arguments, return_lse=True)
        assert not faults(PAGED, got[0], output)
        # An INT8 cache's query is rounded again, with the scales in it.
        int8 = arguments["k_cache"].dtype == torch.int8
        torch.testing.assert_close(got[1].double().cpu(), lse, rtol=0, atol=1e-2 if int8 else 1e-4)


@pytest.mark.parametrize("definition", [DENSE, INT8, PAGED])
def test_the_definitions_are_served(definition):
    axes = {"batch_size": 2, "num_qo_heads": 8, "num_kv_heads": 2, "kv_len": 192, "num_blocks": 3}
    inputs = inputs_of(definition, **axes, num_pages=300, len_indptr=3, num_kv_indices=222)
    case = case_of(BUILTINS[definition].signature)
    with kernel():
        assert not faults(definition, case.ours(inputs)(), case.reference(**inputs))


def test_the_check_rejects_a_dropped_key_and_a_natural_log():
    inputs = inputs_of(PAGED, batch_size=1, num_pages=4096, len_indptr=2, num_kv_indices=4096)
    output, lse = case_of(BUILTINS[PAGED].signature).reference(**inputs)
    assert faults(PAGED, ops.gqa_decode(**inputs, seq_lens=ints([4095])), output)
    assert faults(PAGED, ops.gqa_decode(**inputs, return_lse=True), (output, lse))


def test_only_the_pages_in_use_count_towards_the_floor():
    builtin = BUILTINS[PAGED]
    axes = {**builtin.constants, "batch_size": 1, "num_pages": 9316, "len_indptr": 2, "num_kv_indices": 73}
    assert builtin.signature.work(axes, builtin.dtypes).read_bytes == 73 * 4096 + 32 * 256 + 4 * (73 + 2)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("plan", [None, SPLIT])
def test_wild_indices_hide_keys_and_read_nothing(plan, int8):
    q, k, v = normal(3, 4, 64), normal(6, 16, 2, 64, seed=1), normal(6, 16, 2, 64, seed=2)
    scales = {"k_scale": torch.full((2, 64), 1 / 32, device=DEVICE)} if int8 else {}
    stored = [(32 * t).clamp(-128, 127).to(torch.int8) if int8 else t for t in (k, v)]
    k, v = (t / 32 if int8 else t for t in stored)
    scales |= {"v_scale": scales["k_scale"]} if int8 else {}
    table = ints([[-1, 2, 6, 4], [2**32 + 1, -(2**32), 2**31, -7], [0, 1, 3, 5]], torch.int64)
    with kernel(plan):
        paged = ops.gqa_decode(q, *stored, ints([2**40, 64, -3], torch.int64), page_table=table, **scales)
        packed = ops.gqa_decode(q, *stored, kv_indptr=ints([-5, 4, 2, 2**30]), kv_indices=ints([-1, 2, 6, 4]), **scales)
    first, last = (by_hand(q[b, None], k[n].flatten(0, 1), v[n].flatten(0, 1))[0] for b, n in ((0, [2, 4]), (2, [4])))
    assert not faults(DENSE, paged, torch.cat([first, 0 * first, 0 * first]))
    assert not faults(DENSE, packed, torch.cat([first, 0 * first, last]))


def test_every_code_is_unpacked_exactly():
    codes = torch.arange(-128, 128, device=DEVICE).to(torch.int8).view(1, 1, 2, 128)
    ones = torch.ones(2, 128, device=DEVICE)
    with kernel():
        got = ops.gqa_decode(normal(1, 2, 128), 0 * codes, codes, k_scale=ones, v_scale=ones)
    assert torch.equal(got.flatten(), codes.flatten().bfloat16())


def test_every_fp8_code_is_unpacked_exactly():
    codes = torch.arange(256, device=DEVICE).to(torch.uint8).view(1, 1, 2, 128)
    keys, values, one = (0 * codes).view(FP8.dtype), codes.view(FP8.dtype), torch.ones((), device=DEVICE)
    with kernel():
        got = ops.gqa_decode(normal(1, 2, 128), keys, values, k_scale=one, v_scale=one)
    torch.testing.assert_close(got.flatten(), values.flatten().bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("softcap", [1e-3, 30, 1e9])
def test_a_soft_cap_of_any_size_is_exact(softcap):
    q, k = 9 * normal(1, 8, 64), normal(1, 1, 1, 64, seed=1)
    with kernel():
        lse = ops.gqa_decode(q, k, k, softcap=softcap, return_lse=True)[1]
    wanted = softcap * (q.double() @ k.double().flatten() / 8 / softcap).tanh()
    torch.testing.assert_close(lse.double(), wanted, rtol=2e-5, atol=5e-5 * min(softcap, 1))


def test_scores_far_apart_do_not_overflow():
    k, v = normal(1, 300, 1, 64, seed=1), normal(1, 300, 1, 64, seed=2)
    for plan in (None, SPLIT):
        with kernel(plan):
            assert torch.equal(ops.gqa_decode(100 * k[:, [3, 290], 0], k, v, sm_scale=50.0), v[:, [3, 290], 0])


def test_a_number_of_splits_that_is_no_power_of_two():
    q, k, v = normal(1, 2, 64), normal(1, 4000, 1, 64, seed=1), normal(1, 4000, 1, 64, seed=2)
    with kernel(Plan("triton", 64, 4, 2, programs=37)):
        assert not faults(DENSE, ops.gqa_decode(q, k, v), by_hand(q, k[0], v[0])[0])


def test_a_cache_stored_head_by_head_is_read_in_place():
    q, k, v = normal(2, 4, 64), normal(2, 2, 90, 64, seed=1), normal(2, 2, 90, 64, seed=2)
    wanted = torch.nn.functional.scaled_dot_product_attention(
        *(t.float() for t in (q[:, :, None], k, v)), enable_gqa=True
    )
    with kernel():
        assert not faults(DENSE, ops.gqa_decode(q, k.transpose(1, 2), v.transpose(1, 2)), wanted[:, :, 0])


def test_an_empty_cache_gives_zeros():
    for scope in (kernel(), ops.use("reference")):
        with scope:
            output, lse = ops.gqa_decode(normal(2, 4, 64), *[normal(2, 0, 2, 64)] * 2, return_lse=True)
        assert not output.any() and (lse == -math.inf).all()


@pytest.mark.gpu
def test_pages_past_4_gib():
    cache = torch.empty(2**14 + 8, 128, 8, 128, dtype=torch.bfloat16, device=DEVICE)
    cache[-2:], q = normal(2, 128, 8, 128), normal(1, 8, 128, seed=1)
    wanted = by_hand(q, *[cache[-2:].flatten(0, 1)] * 2)[0]
    for plan in (None, SPLIT):
        with kernel(plan):
            got = ops.gqa_decode(q, cache, cache, page_table=ints([[len(cache) - 2, len(cache) - 1]]))
        assert not faults(DENSE, got, wanted)


def balanced_plan():
    return STREAMING[1] if device_info(DEVICE).sm == (9, 0) else BALANCED


@pytest.mark.parametrize(
    "batch", [2, 37, pytest.param(64, marks=pytest.mark.gpu), pytest.param(150, marks=pytest.mark.gpu)]
)
@pytest.mark.usefixtures("_short_pieces")
def test_every_sequence_runs_when_the_longest_go_first(batch):
    """Many lengths tie, and some are out of range."""
    q, cache = normal(batch, 4, 64), normal(batch, 400, 1, 64, seed=1)
    lengths = ints([2**31 - 1, *random.Random(batch).choices([-(2**31), -1, 0, 1, 17, 17, 40, 48], k=batch - 1)])
    with ops.use("reference"):
        wanted = ops.gqa_decode(q, cache, cache, lengths)
    with kernel(balanced_plan()):
        assert not faults(DENSE, ops.gqa_decode(q, cache, cache, lengths, out=torch.full_like(q, math.nan)), wanted)


@pytest.mark.usefixtures("_short_pieces")
@pytest.mark.slow
def test_cut_sequences_need_no_clean_workspace_and_leave_no_tag_in_it():
    q, cache, lengths = normal(3, 4, 64), normal(3, 400, 1, 64, seed=1), ints([400, 9, 290])
    with kernel(balanced_plan()):
        call = functools.partial(ops.gqa_decode, q, cache, cache, lengths)
        size, results = record_calls(call, dry=True)[0].workspace_bytes, []
        for fill in (0, 1, 255):
            workspace, intact = fenced(q.new_full((size,), fill, dtype=torch.uint8), 7)
            results += [call(workspace=workspace) for _ in range(1 + (fill == 255))]
            assert intact() and (workspace != fill).any()
            assert not (workspace.view(torch.int64) >> balance.COUNT_BITS.value == balance.TAG.value >> 12).any()
    with ops.use("reference"):
        assert not faults(DENSE, results[0], call())
    assert all(torch.equal(each, results[0]) for each in results)


@triton.jit
def list_pieces(found, seq_lens, batch, cohort, cuts, whole, least):
    lengths, lane = Lengths(seq_lens, None, None, 0, 2**30, None), tl.arange(0, balance.COHORT)
    sequence, piece = balance.find_piece(lengths, batch, cohort, cuts, whole, least, lane, 1, 0)
    found += 3 * (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1))
    tl.store(found, sequence)
    tl.store(found + 1, piece.index)
    tl.store(found + 2, piece.count)


@pytest.mark.parametrize(("batch", "axes"), [(32, {"outlier": 32}), (40, {"skew": 1}), (33, {}), (70, {"skew": 2})])
def test_pieces_cover_each_sequence_once_and_none_is_much_over_a_share(batch, axes):
    lengths = split(2**20, batch, axes)
    problem = planner.Problem(batch, 2**14, 8, 4, 128, paged=True, int8=False, aligned=True, lengths="mean")
    plan = planner.default(problem, H100)
    shares, (_, items, cohorts) = planner.sharing(problem, plan), planner.grid(problem, plan)
    found = torch.empty(cohorts * items, 3, dtype=torch.int64, device=DEVICE)
    list_pieces[1, items, cohorts](found, ints(lengths), batch, *shares)
    pieces = [each for each in found.tolist() if each[2]]
    counts = {sequence: count for sequence, _, count in pieces}
    assert sorted(pieces) == [[b, i, counts[b]] for b in range(batch) for i in range(counts[b])]
    sizes = [lengths[b] / count for b, _, count in pieces if b < shares.cohort]
    assert not axes or max(sizes) <= 1.3 * sum(lengths[: shares.cohort]) / shares.cuts
    assert all(later < earlier + max(sizes) / 4 for earlier, later in itertools.combinations(sizes, 2))
    assert axes or len(pieces) == batch  # even lengths are not cut


@pytest.mark.parametrize(("batch", "outlier", "most"), [(8, 1, 1), (8, 2, 1), (8, 200, 4), (5, 50, 4)])
def test_one_wave_of_short_sequences_cuts_only_one_that_holds_much_of_the_batch(batch, outlier, most):
    problem = planner.Problem(batch, 2048, 8, 4, 128, paged=True, int8=False, aligned=True, lengths="mean")
    plan, lengths = planner.default(problem, H100), split(2000 * batch, batch, {"outlier": outlier})
    found = torch.empty(planner.grid(problem, plan)[1], 3, dtype=torch.int64, device=DEVICE)
    list_pieces[1, len(found), 1](found, ints(lengths), batch, *planner.sharing(problem, plan))
    wanted = [[0, i, most] for i in range(most)] + [[b, 0, 1] for b in range(1, batch)]
    assert sorted(each for each in found.tolist() if each[2]) == wanted


@pytest.mark.gpu
def test_one_graph_serves_any_mix_of_lengths():
    q, cache, lengths = normal(32, 8, 128), normal(32, 8192, 2, 128, seed=1), ints([1] * 32)
    call, graph = functools.partial(ops.gqa_decode, q, cache, cache, lengths), torch.cuda.CUDAGraph()
    call()
    with torch.cuda.graph(graph):
        got = call()
    for axes in ({"outlier": 1000}, {}, {"skew": 1}, {"skew": 3}):
        lengths.copy_(ints(split(2**14, 32, axes)))
        graph.replay()
        with ops.use("reference"):
            assert not faults(BY_ROW, got, call())


def test_a_short_call_needs_no_merge_and_a_long_ragged_one_is_balanced():
    def chosen(batch, context, int8=False, lengths="mean"):
        return planner.default(planner.Problem(batch, context, 8, 4, 128, True, int8, True, lengths=lengths), H100)

    assert chosen(1, 256) == Plan("hopper", 32, 8, stages=1, programs=1, channels=32)
    assert chosen(16, 128) == Plan("hopper", 32, 8, stages=1, programs=1)
    assert chosen(1, 64, int8=True).stages > 1
    assert not chosen(16, 1024).longest_first and not chosen(8, 1024, lengths="limit").longest_first
    assert not chosen(8, 1024).longest_first and chosen(8, 2048).longest_first and chosen(32, 1024).longest_first
    assert all(chosen(batch, 4096, lengths="limit").longest_first for batch in (8, 16, 64, 1000))
    assert not chosen(64, 4096, lengths="full").longest_first and not chosen(64, 128, lengths="limit").longest_first


@pytest.mark.parametrize(("batch", "changes"), [(1, False), (4, False), (16, True), (40, False)])
def test_even_lengths_spare_one_wave_the_search_for_long_sequences(batch, changes):
    q, cache = (torch.empty(batch, *n, 128, dtype=torch.bfloat16, device="meta") for n in ((32,), (2304, 8)))
    call = functools.partial(ops.gqa_decode, q, cache, cache, torch.empty(batch, dtype=torch.int32, device="meta"))
    calls = record_calls(lambda: (call(), call(even_lengths=True)), dry=True)
    usual, even = (planner.default(each.problem, H100) for each in calls)
    assert (even != usual) == changes == (usual.longest_first and not even.longest_first)


def test_splits_fill_the_gpu_and_no_more():
    def splits(batch, context):
        problem = planner.Problem(batch, context, 8, 4, 128, paged=False, int8=False, aligned=True)
        return planner.split_count(problem, planner.default(problem, H100))

    assert splits(256, 4096) == splits(1, 64) == 1
    assert 8 * splits(1, 2**17) >= 0.9 * H100.multiprocessors


CODES, SCALE = torch.zeros(2, 96, 2, 64, dtype=torch.int8), torch.ones(2, 64)
FP8 = CODES.view(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(2, 9, 4, 64).bfloat16()}, "q: .*1 to 8 query tokens"),
        ({"q": torch.zeros(2, 4, 512).bfloat16()}, "q: the head size must be 1 to 256"),
        ({"q": torch.zeros(2, 3, 64).bfloat16()}, "k_cache: q's 3 heads must be a multiple of its 2"),
        ({"k_scale": SCALE}, "k_scale: only an int8 cache"),
        ({"dropped": torch.zeros(2).int()}, "dropped: only an int8 cache"),
        ({"dropped": torch.zeros(3).int()}, r"dropped: shape must be \[2\]"),
        ({"k_cache": CODES, "v_cache": CODES}, "k_cache: dtype int8 needs k_scale and v_scale"),
        ({"k_cache": CODES, "k_scale": SCALE, "v_scale": SCALE}, "v_cache: dtype must be int8"),
        ({"k_cache": CODES, "k_scale": torch.ones(2, 3, 2, 64), "v_scale": torch.ones(2, 3, 2, 64)}, "multiple of 64"),
        ({"kv_indptr": torch.zeros(3).int()}, "kv_indptr: kv_indptr and kv_indices go together"),
        ({"kv_indices": torch.zeros(3).int(), "page_table": torch.zeros(2, 1).int()}, "page_table: give either"),
        ({"page_table": torch.zeros(1, 2**25).int().expand(2, -1)}, "k_cache: a sequence may span"),
        ({"k_cache": FP8, "v_cache": FP8}, "k_cache: dtype float8_e4m3fn needs k_scale and v_scale"),
        ({"k_cache": FP8, "v_cache": FP8, "k_scale": SCALE, "v_scale": SCALE}, r"k_scale: shape must be \[2\]"),
        ({"first_key": torch.zeros(3).int()}, r"first_key: shape must be \[2\]"),
        ({"softcap": 0}, "softcap: must be None or positive"),
        ({"window": 0}, "window: must be"),
        ({"sm_scale": math.nan}, "sm_scale: must be finite"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"q": torch.zeros(2, 4, 64).bfloat16(), "k_cache": CODES.bfloat16(), "v_cache": CODES.bfloat16()}
    with pytest.raises((TypeError, ValueError), match=message):
        ops.gqa_decode(**arguments | change)
