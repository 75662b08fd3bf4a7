"""The published definition, its shapes, cost and tolerance."""

from dataclasses import replace

from floorline.hardware.floor import Work
from floorline.kernels.gdn_decode.plan import MAX_TOKENS, Problem
from floorline.kernels.spec_types import FLOAT_DTYPES, INDEX_DTYPES, Argument, Axes, Builtin, Signature, Tolerance

_QK = ("batch_size", "seq_len", "num_q_heads", "head_size")
_V = ("batch_size", "seq_len", "num_v_heads", "head_size")
_GATE = ("batch_size", "seq_len", "num_v_heads")
_STATE = ("batch_size", "num_v_heads", "head_size", "head_size")
_PARAMETER = ("float32", "bfloat16", "float16")

GDN_DECODE = Signature(
    family="gdn_decode",
    name="gdn_decode",
    op_type="gdn",
    axes={
        "batch_size": "Sequences that each decode one token.",
        "seq_len": "Tokens per sequence.",
        "num_q_heads": "Query heads.",
        "num_k_heads": "Key heads.",
        "num_v_heads": "Value heads, each with its own state.",
        "head_size": "Width of a query, key or value head.",
    },
    constraints=("seq_len == 1", "num_k_heads == num_q_heads", "num_v_heads % num_q_heads == 0"),
    inputs=(
        Argument("q", _QK, FLOAT_DTYPES, "Queries.", ("query",)),
        Argument("k", ("batch_size", "seq_len", "num_k_heads", "head_size"), FLOAT_DTYPES, "Keys.", ("key",), like="q"),
        Argument("v", _V, FLOAT_DTYPES, "Values.", ("value",), like="q"),
        Argument("state", _STATE, ("float32",), "The state, indexed [v, k].", ("initial_state",), optional=True),
        Argument("A_log", ("num_v_heads",), _PARAMETER, "Log of each head's decay rate.", ("a_log",)),
        Argument("a", _GATE, FLOAT_DTYPES, "The token's time step, before bias and softplus."),
        Argument("dt_bias", ("num_v_heads",), _PARAMETER, "Added to a."),
        Argument("b", _GATE, FLOAT_DTYPES, "The token's write strength, before the sigmoid."),
        Argument("scale", None, ("float32",), "Multiplies the output.", ("sm_scale",), optional=True),
        Argument("qk_l2norm", None, ("bool",), "Whether q and k are normalised first.", optional=True),
    ),
    outputs=(
        Argument("output", _V, FLOAT_DTYPES, "The new state applied to the query.", ("out", "o"), like="q"),
        Argument("new_state", _STATE, ("float32",), "The state after this token.", ("final_state",)),
    ),
    flops=lambda n: 7 * n["batch_size"] * n["num_v_heads"] * n["head_size"] ** 2,
    problems=lambda n: [Problem(n["batch_size"], n["num_v_heads"], n["head_size"], n["head_size"])],
    # The output may be one bf16 step off. The state is fp32 throughout, and errors in it compound over a sequence.
    tolerances={"output": Tolerance(element=1e-2, row=3e-3), "new_state": Tolerance(element=1e-5, row=1e-5)},
)


def _pooled(arguments: tuple[Argument, ...]) -> tuple[Argument, ...]:
    pool = ("pool_size", *_STATE[1:])
    return tuple(replace(each, axes=pool, optional=False) if each.axes == _STATE else each for each in arguments)


def _mtp_work(n: Axes) -> Work:
    """Count 16-bit tokens. Each sequence's state is read once and written after each token, and the pool is not."""
    tokens, size, heads = n["batch_size"] * n["seq_len"], n["head_size"], n["num_v_heads"]
    token_bytes, state_bytes = 2 * (2 * n["num_q_heads"] * size + heads * (size + 2)), 4 * heads * size**2
    read, written = tokens * token_bytes + n["batch_size"] * state_bytes, tokens * (2 * heads * size + state_bytes)
    return Work(read, written, 7 * tokens * heads * size**2, "fp32")


GDN_MTP = replace(
    GDN_DECODE,
    name="gdn_mtp",
    label="gdn_decode, several tokens",
    axes={**GDN_DECODE.axes, "batch_size": "Sequences.", "pool_size": "States in the pool."},
    constraints=(f"1 <= seq_len <= {MAX_TOKENS}", "batch_size <= pool_size", *GDN_DECODE.constraints[1:]),
    inputs=(
        *_pooled(GDN_DECODE.inputs),
        Argument("state_indices", ("batch_size",), INDEX_DTYPES, "Each sequence's slot.", ("initial_state_indices",)),
        Argument(
            "step_states",
            ("pool_size", "seq_len", *_STATE[1:]),
            ("float32",),
            "Receives the state after each token.",
            ("intermediate_states_buffer",),
            optional=True,
        ),
    ),
    outputs=(GDN_DECODE.outputs[0], replace(_pooled(GDN_DECODE.outputs)[1], description="The pool, unchanged.")),
    flops=lambda n: int(_mtp_work(n).flops),
    cost=_mtp_work,
)

_CAPTURES = {1: 10, 4: 8, 8: 7, 16: 7, 32: 7, 48: 7, 64: 8}  # batch size -> published workloads

SIGNATURES = (GDN_DECODE, GDN_MTP)
BUILTINS = (
    Builtin(
        name="gdn_decode_qk4_v8_d128_k_last",
        description="One Gated DeltaNet decode step of Qwen3-Next, on one of four tensor-parallel ranks.",
        signature=GDN_DECODE,
        constants={"seq_len": 1, "num_q_heads": 4, "num_k_heads": 4, "num_v_heads": 8, "head_size": 128},
        workloads=[{"batch_size": size} for size, count in _CAPTURES.items() for _ in range(count)],
        published=True,
        scalars={"scale": 128**-0.5},
    ),
)
