"""DeepSeek-V4.1's router: shapes, cost and tolerance."""

from floorline.kernels.moe_router.plan import Problem
from floorline.kernels.spec_types import HALF_DTYPES, Argument, Builtin, Signature, Tolerance

TOP_K = 6
TIE = 1e-4  # experts whose score + bias differ by less may stand in either order

MOE_ROUTER = Signature(
    family="moe_router",
    name="moe_router",
    op_type="moe_router",
    axes={"M": "Tokens.", "D": "Width of a token.", "E": "Experts.", "top_k": "Experts chosen for a token."},
    constraints=("top_k == 6", "top_k <= E"),
    inputs=(
        Argument("x", ("M", "D"), HALF_DTYPES, "Tokens.", ("hidden_states", "input")),
        Argument("weight", ("E", "D"), HALF_DTYPES, "One expert a row.", ("router_weight", "w"), like="x"),
        Argument("bias", ("E",), ("float32",), "Added to the scores to rank them.", ("correction_bias",)),
        Argument("scale", None, ("float32",), "What a token's weights sum to.", ("routed_scaling_factor",), True),
    ),
    outputs=(
        Argument("ids", ("M", "top_k"), ("int32",), "The chosen experts, best first.", ("topk_ids",)),
        Argument("weights", ("M", "top_k"), ("float32",), "Their scores, renormalised.", ("topk_weights",)),
    ),
    flops=lambda n: 2 * n["M"] * n["E"] * n["D"],
    problems=lambda n: [Problem(n["M"], n["E"], n["D"], n["top_k"], aligned) for aligned in (True, False)],
    operand="bf16",
    # Half of the 1e-4 allowed, since an element's bound counts its size twice. Logits rounded to bf16 miss by 1e-3.
    tolerances={"ids": Tolerance(element=0, row=0), "weights": Tolerance(element=5e-5, row=1e-4)},
)

SIGNATURES = (MOE_ROUTER,)
BUILTINS = (
    Builtin(
        "moe_router_gemm_topk_deepseek41_d5120_e384_topk6",
        "DeepSeek-V4.1-Flash's router: logits, square roots of softplus, and the best six of 384 experts.",
        MOE_ROUTER,
        {"D": 5120, "E": 384, "top_k": 6},
        [{"M": m} for m in (1, 6, 16, 48, 96, 192, 384, 1024, 2048, 4096, 8192)],
        published=False,
        scalars={"scale": 1.5},
    ),
)
