"""The expert layer's signature, cost and tolerance. Its definitions are in the model set."""

from floorline.hardware.floor import Work
from floorline.kernels.grouped_gemm_fp8_fp4.plan import WEIGHT_GROUP
from floorline.kernels.grouped_gemm_fp8_fp4.spec import BYTES, GROUPED_GEMM, used_experts
from floorline.kernels.moe.plan import Problem
from floorline.kernels.spec_types import INDEX_DTYPES, Argument, Axes, Builtin, Signature, Tolerance


def flops(n: Axes) -> int:
    return 3 * n["M"] * n["top_k"] * n["D"] * n["gate_up"]


def _cost(n: Axes) -> Work:
    pairs, tokens = n["M"] * n["top_k"], 2 * n["M"] * n["D"]
    expert = n["gate_up"] * (n["D_bytes"] + n["D_groups"]) + n["D"] * (n["I_bytes"] + n["I_groups"])
    return Work(used_experts({**n, "M": pairs}) * expert + tokens + 8 * pairs, tokens, flops(n), "bf16")


MOE = Signature(
    family="moe",
    name="moe",
    op_type="moe_fp4",
    axes={
        "M": "Tokens.",
        "top_k": "Experts of each token.",
        "E": "Experts.",
        "D": "Width of a token.",
        "gate_up": "Gate rows and then up rows of an expert: twice its inner width.",
        "D_bytes": "Bytes in a row of w13.",
        "D_groups": "Scales of a row of w13.",
        "I_bytes": "Bytes in a row of w2.",
        "I_groups": "Scales of a row of w2.",
    },
    optional_axes={"skew": GROUPED_GEMM.optional_axes["skew"]},
    constraints=(
        "D == 2 * D_bytes",
        f"D == {WEIGHT_GROUP} * D_groups",
        "gate_up == 4 * I_bytes",
        f"gate_up == {2 * WEIGHT_GROUP} * I_groups",
    ),
    inputs=(
        Argument("x", ("M", "D"), ("bfloat16",), "Activations.", ("hidden_states",)),
        Argument("ids", ("M", "top_k"), INDEX_DTYPES, "Each token's experts.", ("topk_ids",)),
        Argument("weights", ("M", "top_k"), ("float32",), "What their results are multiplied by.", ("topk_weights",)),
        Argument("w13", ("E", "gate_up", "D_bytes"), BYTES, "Gate and up weights, as pairs of e2m1."),
        Argument("w13_scale", ("E", "gate_up", "D_groups"), BYTES, "Their scales, as ue8m0.", structured=True),
        Argument("w2", ("E", "D", "I_bytes"), BYTES, "Down weights, as pairs of e2m1."),
        Argument("w2_scale", ("E", "D", "I_groups"), BYTES, "Their scales, as ue8m0.", structured=True),
    ),
    outputs=(Argument("out", ("M", "D"), ("bfloat16",), "The weighted sum of each token's experts.", ("output",)),),
    flops=flops,
    cost=_cost,
    problems=lambda n: [Problem(n["M"], n["top_k"], n["E"], n["D"], n["gate_up"] // 2, each) for each in (True, False)],
    operand="bf16",
    # Rounding gate, up, their product, each result and the sum to bf16 costs 4e-3 of a row. FP8 activations cost 4e-2.
    tolerances={"out": Tolerance(element=3e-2, row=1e-2, by_row=True)},
)


def sizes(experts: int, top_k: int, width: int, inner: int) -> dict[str, int]:
    """Return every axis but M."""
    packed = {"D_bytes": width // 2, "I_bytes": inner // 2}
    scales = {"D_groups": width // WEIGHT_GROUP, "I_groups": inner // WEIGHT_GROUP}
    return {"top_k": top_k, "E": experts, "D": width, "gate_up": 2 * inner, **packed, **scales}


SIGNATURES = (MOE,)
BUILTINS: tuple[Builtin, ...] = ()
