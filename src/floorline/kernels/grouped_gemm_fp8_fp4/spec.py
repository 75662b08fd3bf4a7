"""DeepSeek-V4.1's two expert projections: shapes, routing, cost and tolerance."""

import collections
import functools
import itertools
import math
import random

from floorline.hardware.floor import Work
from floorline.kernels.grouped_gemm_fp8_fp4.plan import WEIGHT_GROUP, Problem
from floorline.kernels.spec_types import Argument, Axes, Builtin, Signature, Tolerance, countable

EXPERTS_PER_TOKEN = 6
BYTES = ("uint8", "int8")  # flashinfer-bench has no uint8, so its definitions hold the same bytes as int8


@functools.lru_cache(maxsize=64)
def routed_ids(rows: int, experts: int, skew: float, top_k: int) -> tuple[int, ...]:
    """Draw `top_k` distinct experts for one token after another. Their popularity is exp(skew * N(0, 1))."""
    draws, ids = random.Random(rows), []
    popularity = [*itertools.accumulate(math.exp(draws.gauss(0, skew)) for _ in range(countable("E", experts, 2**14)))]
    chosen = set[int]()
    for _ in range(rows if experts else 0):
        if len(chosen) == min(max(top_k, 1), experts):
            chosen.clear()
        while (expert := draws.choices(range(experts), cum_weights=popularity)[0]) in chosen:
            pass
        chosen.add(expert)
        ids.append(expert)
    return tuple(ids)


def routed_rows(rows: int, experts: int, skew: float = 0.0, top_k: int = EXPERTS_PER_TOKEN) -> tuple[int, ...]:
    counts = collections.Counter(routed_ids(rows, experts, skew, top_k))
    return tuple(counts[expert] for expert in range(experts))


def routing(n: Axes) -> tuple[int, ...]:
    return routed_rows(n["M"], n["E"], n.get("skew", 0), n.get("top_k", EXPERTS_PER_TOKEN))


def flops(n: Axes) -> int:
    return 2 * n["M"] * n["N"] * n["K"]


def used_experts(n: Axes) -> int:
    """Count the experts that get a row. From 64 rows an expert on, without skew, one in e^64 gets none."""
    return n["E"] if n["M"] > 64 * n["E"] and not n.get("skew") else sum(map(bool, routing(n)))


def _cost(n: Axes) -> Work:
    m, used = n["M"], used_experts(n)
    read = used * n["N"] * (n["K_bytes"] + n["w_groups"]) + m * (n["K"] + n["a_groups"]) + 4 * n["len_offsets"]
    return Work(read, 2 * m * n["N"], flops(n), "fp8")


GROUPED_GEMM = Signature(
    family="grouped_gemm_fp8_fp4",
    name="grouped_gemm_fp8_fp4",
    op_type="grouped_gemm",
    axes={
        "M": "Routed rows, six for each token.",
        "E": "Experts.",
        "N": "Output features.",
        "K": "Input features.",
        "K_bytes": "Bytes in a row of weights.",
        "a_groups": "Scales of a row of activations.",
        "w_groups": "Scales of a row of weights.",
        "len_offsets": "One more than the experts.",
    },
    optional_axes={
        "top_k": "Rows of each token, where that is not six.",
        "skew": "Standard deviation of the logarithm of the experts' popularity.",
    },
    constraints=(
        "K == 2 * K_bytes",
        f"K == {WEIGHT_GROUP} * w_groups",
        "K == 32 * a_groups or K == 128 * a_groups",
        "len_offsets == E + 1",
    ),
    inputs=(
        Argument("a", ("M", "K"), ("float8_e4m3fn",), "Activations, sorted by expert.", ("A", "x")),
        Argument("a_scale", ("M", "a_groups"), BYTES, "Their scales, as ue8m0.", ("sfa",), structured=True),
        Argument("w", ("E", "N", "K_bytes"), BYTES, "Weights, as pairs of e2m1.", ("b", "B", "weight")),
        Argument("w_scale", ("E", "N", "w_groups"), BYTES, "Their scales, as ue8m0.", ("sfb",), structured=True),
        Argument("offsets", ("len_offsets",), ("int32",), "Where each expert's rows start.", ("m_indptr",)),
    ),
    outputs=(Argument("out", ("M", "N"), ("bfloat16",), "Each row times its expert's weights.", ("output", "d")),),
    flops=flops,
    cost=_cost,
    problems=lambda n: [
        Problem(n["M"], n["E"], n["N"], n["K"], n["K"] // max(n["a_groups"], 1), dense) for dense in (True, False)
    ],
    operand="fp8",
    # Rounding to bf16 costs up to 3.9e-3 of an element. The rest is for FP8 products, whose accumulator is short.
    tolerances={"out": Tolerance(element=1e-2, row=5e-3)},
)


def sizes(experts: int, n: int, k: int, group: int = 32) -> dict[str, int]:
    """Return every axis but M."""
    packed = {"K_bytes": k // 2, "a_groups": k // group, "w_groups": k // WEIGHT_GROUP}
    return {"E": experts, "N": n, "K": k, **packed, "len_offsets": experts + 1}


_ROWS = [{"M": EXPERTS_PER_TOKEN * tokens} for tokens in (1, 6, 16, 48, 96, 192, 384, 1024, 2048, 4096, 8192)]

SIGNATURES = (GROUPED_GEMM,)
BUILTINS = tuple(
    Builtin(
        f"grouped_gemm_fp8_fp4_e384_n{n}_k{k}_g32",
        f"The {role} of DeepSeek-V4.1-Flash's experts.",
        GROUPED_GEMM,
        sizes(384, n, k),
        _ROWS,
        published=False,
    )
    for n, k, role in ((4608, 5120, "gate and up projections"), (5120, 2304, "down projection"))
)
