"""The published definition, its shapes, cost and tolerance."""

from floorline.kernels.gdn_prefill.plan import Problem
from floorline.kernels.lengths import LENGTH_AXES
from floorline.kernels.spec_types import FLOAT_DTYPES, HALF_DTYPES, Argument, Builtin, Signature, Tolerance

_PARAMETER = ("float32", "bfloat16", "float16")
_Q, _K, _V = (("total_seq_len", f"num_{name}_heads", "head_size") for name in "qkv")
_GATE = ("total_seq_len", "num_v_heads")
_STATE = ("num_seqs", "num_v_heads", "head_size", "head_size")
# The chunked form rounds the state and every other operand to bf16. `cases.check_outputs` says how this is applied.
TOLERANCE = Tolerance(element=8e-2, row=1.2e-2)

GDN_PREFILL = Signature(
    family="gdn_prefill",
    name="gdn_prefill",
    op_type="gdn",
    axes={
        "total_seq_len": "Tokens of all the sequences together.",
        "num_seqs": "Sequences.",
        "len_cu_seqlens": "Sequences, plus one.",
        "num_q_heads": "Query heads.",
        "num_k_heads": "Key heads.",
        "num_v_heads": "Value heads, each with its own state.",
        "head_size": "Width of a query, key or value head.",
    },
    optional_axes=LENGTH_AXES,
    constraints=("len_cu_seqlens == num_seqs + 1", "num_k_heads == num_q_heads", "num_v_heads % num_q_heads == 0"),
    inputs=(
        Argument("q", _Q, HALF_DTYPES, "Queries.", ("query",)),
        Argument("k", _K, HALF_DTYPES, "Keys.", ("key",), like="q", structured=True),
        Argument("v", _V, HALF_DTYPES, "Values.", ("value",), like="q"),
        Argument("state", _STATE, ("float32",), "The states, indexed [v, k].", ("initial_state",), optional=True),
        Argument("A_log", ("num_v_heads",), _PARAMETER, "Log of each head's decay rate.", ("a_log",)),
        Argument("a", _GATE, FLOAT_DTYPES, "Each token's time step, before bias and softplus."),
        Argument("dt_bias", ("num_v_heads",), _PARAMETER, "Added to a."),
        Argument("b", _GATE, FLOAT_DTYPES, "Each token's write strength, before the sigmoid."),
        Argument(
            "cu_seqlens", ("len_cu_seqlens",), ("int64", "int32"), "Where each sequence starts and the last ends."
        ),
        Argument("scale", None, ("float32",), "Multiplies the output.", ("sm_scale",), optional=True),
    ),
    outputs=(
        Argument("output", _V, HALF_DTYPES, "Each token's state applied to its query.", ("out", "o"), like="q"),
        Argument("new_state", _STATE, ("float32",), "The state after each sequence's last token.", ("final_state",)),
    ),
    flops=lambda n: 7 * n["total_seq_len"] * n["num_v_heads"] * n["head_size"] ** 2,
    problems=lambda n: [
        Problem(n["total_seq_len"], n["num_seqs"], n["num_v_heads"], n["head_size"], n["head_size"], aligned, fp16)
        for aligned in (True, False)
        for fp16 in (False, True)
    ],
    operand="bf16",
    tolerances={"output": TOLERANCE, "new_state": TOLERANCE},
)

# The published workloads: by number of sequences their tokens, and the numbers of sequences in those of 8192 tokens.
_CAPTURES = {
    1: (
        6, 12, 13, 14, 16, 16, 16, 18, 23, 24, 30, 30, 30, 31, 35, 35, 48, 49, 49, 49, 61, 67, 68, 79, 92, 97, 97,
        116, 134, 134, 525, 1377, 2107,
    ),
    2: (
        28, 32, 35, 35, 40, 42, 46, 76, 76, 76, 81, 85, 91, 91, 114, 114, 118, 132, 185, 248, 341, 461, 574, 983, 983,
        2040, 3271, 5709,
    ),
    3: (82, 139, 139, 202, 239, 255, 294, 661, 973, 973, 1592, 1796, 1800, 1800, 2284, 2857),
    4: (401, 832, 959, 959),
    5: (3028,),
    13: (3999,),
    15: (4124,),
}  # fmt: skip
_FULL = (20, 25, 32, 32, 34, 34, 35, 37, 38, 38, 39, 43, 43, 48, 56, 57)
_SHAPES = [(tokens, n) for n, lengths in _CAPTURES.items() for tokens in lengths] + [(8192, n) for n in _FULL]

SIGNATURES = (GDN_PREFILL,)
BUILTINS = (
    Builtin(
        name="gdn_prefill_qk4_v8_d128_k_last",
        description="Gated DeltaNet over Qwen3-Next's packed prompts, on one of four tensor-parallel ranks.",
        signature=GDN_PREFILL,
        constants={"num_q_heads": 4, "num_k_heads": 4, "num_v_heads": 8, "head_size": 128},
        workloads=[{"total_seq_len": tokens, "num_seqs": n, "len_cu_seqlens": n + 1} for tokens, n in _SHAPES],
        published=True,
        scalars={"scale": 128**-0.5},
        miniature={"total_seq_len": 185, "num_seqs": 2, "len_cu_seqlens": 3},
    ),
)
