import math
import random

import pytest
import torch
from support.examples.qsa_index_topk import QSA_INDEX, exact
from support.golden import golden_case
from support.kernels import DEVICE, inputs_of, kernel

from floorline import ops
from floorline.hardware.device import H100
from floorline.kernels.qsa_index_topk import plan, reference
from floorline.kernels.qsa_index_topk.cases import check_outputs, row_fault

PLANS = [None, plan.Plan("triton", 64, 64)] if DEVICE.type == "cuda" else [None]
every_kernel = pytest.mark.parametrize("chosen", PLANS, ids=lambda p: "portable" if p else "default")


def inputs(*lengths, seed=0, **sizes):
    return exact(lengths, seed, DEVICE, **sizes)


def run(arguments, chosen=None, **more):
    with kernel(chosen):
        return ops.qsa_index_topk(**arguments, **more)


def expected(arguments):
    return reference.qsa_index_topk(**arguments)


@pytest.mark.parametrize("implementation", [run, expected])
def test_golden_vectors(implementation):
    tensors, _ = golden_case("qsa_index", "c0")
    got = implementation({name: tensors[name] for name in ("q", "k_cache", "page_table", "context_lens")})
    for indices, scores, length in zip(got, tensors["scores"], tensors["context_lens"].tolist(), strict=True):
        assert row_fault(indices, scores[:length]) is None


@every_kernel
def test_contexts_no_longer_than_the_top_need_no_keys(chosen):
    for width in (0, 32, 50):
        arguments = inputs(0, 1, 511, 512, -3, width=50)
        arguments["k_cache"].fill_(math.nan)
        got = run(arguments | {"page_table": arguments["page_table"][:, :width]}, chosen).tolist()
        assert got == [[*range(n), *[-1] * (512 - n)] for n in ((0, 1, 511, 512, 0) if width else [0] * 5)]


@every_kernel
def test_ties_go_to_the_lower_block(chosen):
    arguments = inputs(513, 1025, 2500, 9000)
    assert torch.equal(run(arguments, chosen), expected(arguments))
    arguments["k_cache"][:] = arguments["q"][0, 0]
    arguments["q"][1] = 0
    assert run(arguments, chosen).tolist() == [[*range(512)]] * 4


@every_kernel
def test_scores_that_differ_only_in_their_last_bits(chosen):
    arguments = inputs(1500, heads=1)
    arguments["q"][:] = arguments["k_cache"][..., 2:] = 0
    arguments["q"][..., :2], arguments["k_cache"][..., 0] = 1, 2**23
    arguments["k_cache"][..., 1].abs_()
    assert torch.equal(run(arguments, chosen), expected(arguments))


@every_kernel
def test_nan_and_stale_pages_past_the_length_are_not_seen(chosen):
    arguments = inputs(777, width=70)
    wanted, table, cache = expected(arguments), arguments["page_table"][0], arguments["k_cache"]
    cache[table[49:].long()] = cache[table[48], 9:] = math.nan
    table[55:60], table[60:] = -1, 2**31 - 1
    assert torch.equal(run(arguments, chosen), wanted)


@every_kernel
def test_missing_pages_and_nan_keys_score_zero_and_lengths_are_clamped(chosen):
    arguments = inputs(2**31 - 1, width=60)
    arguments["page_table"][0, [3, 7]] = torch.tensor([-1, len(arguments["k_cache"])], device=DEVICE).int()
    arguments["k_cache"][arguments["page_table"][0, 9], :, 0, 5] = math.nan
    got = run(arguments, chosen)
    assert torch.equal(got, expected(arguments))
    assert not {3, 7, 9} & set((got[0] // 16).tolist())


@pytest.mark.parametrize("seed", range(4))
def test_random_sizes_and_dtypes(seed):
    rng = random.Random(seed)
    sizes = {"size": [5, 64, 128, 256][seed], "heads": [20, 8, 1, 3][seed], "page_size": rng.choice([1, 3, 24, 100])}
    arguments = inputs(*(rng.randrange(400, 1500) for _ in range(3)), seed=seed, **sizes)
    if seed % 2:
        arguments = {name: t.half() if t.is_floating_point() else t.long() for name, t in arguments.items()}
    assert torch.equal(run(arguments), expected(arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("capacity", [2**16, 2**17, 2**19, 2**19 + 16])
def test_every_size_of_selection(capacity):
    lengths = [n + d for n in (1024, 2048, 4096, 8192, 16384, 32768, 65536) for d in (0, 1)]
    arguments = inputs(*lengths, capacity - 5, capacity, width=capacity // 16)
    assert torch.equal(run(arguments), expected(arguments))
    arguments["q"].normal_()
    results = ({"block_indices": each} for each in (run(arguments), expected(arguments)))
    assert check_outputs(arguments, *results) == {"block_indices": None}
    # The best blocks all together, so that few groups hold them.
    arguments["k_cache"][arguments["page_table"][-1, 100:140].long()] *= 64
    scores = reference.row_scores(arguments["q"][-1], arguments["k_cache"], arguments["page_table"][-1], capacity)
    assert row_fault(run(arguments)[-1], scores) is None


@pytest.mark.gpu
def test_long_rows_among_short_ones_in_several_pools():
    lengths = [(0, 513, 700, 1025, 90)[row % 5] for row in range(150)]
    lengths[0], lengths[127], lengths[149] = 16000, 9001, 16384
    arguments = inputs(*lengths, width=1024)
    assert torch.equal(run(arguments), expected(arguments))


def test_the_check_takes_any_order_and_rejects_bf16_scores_a_repeat_and_a_lost_block():
    arguments = inputs_of(QSA_INDEX, batch_size=1, max_pages=500, num_pages=501)
    scores = reference.row_scores(arguments["q"][0], arguments["k_cache"], arguments["page_table"][0], 8000)
    wanted = expected(arguments)

    def fault(indices):
        got = {"block_indices": indices.view(1, -1)}
        return check_outputs(arguments, got, {"block_indices": wanted})["block_indices"]

    assert fault(wanted.flip(1)) is None
    assert "lacks one" in fault(scores.topk(513).indices[1:])
    assert "distinct" in fault(torch.cat([wanted[0, :511], wanted[0, :1]]))
    close = 1 + torch.arange(8000.0, device=DEVICE) * 1e-6
    assert row_fault(close.bfloat16().argsort(descending=True, stable=True)[:512], close)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {"q": t["q"].repeat(1, 17, 1)}, "q: needs 1 to 64 heads"),
        (lambda t: {"k_cache": t["k_cache"][:, :0]}, "k_cache: a page must hold"),
        (lambda t: {"k_cache": t["k_cache"].repeat(1, 1, 2, 1)}, r"k_cache: shape must be \[pages, P, 1, "),
        (lambda t: {"k_cache": t["k_cache"][:, :1].expand(-1, 2**28, -1, -1)}, "page_table: a row may span"),
        (lambda t: {"context_lens": t["context_lens"][:1]}, r"context_lens: shape must be \[2\]"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = inputs(20, 30)
    with pytest.raises(ValueError, match=f"^{message}"):
        ops.qsa_index_topk(**arguments | change(arguments))


def test_one_row_is_scored_by_the_whole_gpu_and_a_wide_table_adds_no_programs():
    def programs(rows, capacity):
        problem = plan.Problem(rows, capacity, 4, 128, True)
        return rows * plan.programs_per_row(problem, plan.default(problem, H100))

    assert programs(1, 32768) >= H100.multiprocessors
    assert programs(64, 2**19) == programs(64, 2**16)
    assert programs(64, 512) == 0
