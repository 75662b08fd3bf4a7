"""Whole layers of FP4 experts in the model set."""

from floorline.kernels.grouped_gemm_fp8_fp4.models import LAYERS
from floorline.kernels.moe.spec import MOE, sizes
from floorline.kernels.spec_types import Builtin, table

_STEPS = ((1, 0), (64, 1), (4096, 0), (4096, 1))
_MORE_STEPS = dict.fromkeys(("gpt-oss-20b", "DeepSeek-V4.1-Flash"), ((8, 0), (512, 0), (8192, 0)))

MODELS = tuple(
    Builtin(
        f"moe_fp4_e{experts}_d{width}_i{inner}_top{top_k}",
        f"The expert layer of {model}.",
        MOE,
        sizes(experts, top_k, width, inner),
        table("M skew", *_STEPS, *_MORE_STEPS.get(model, ())),
        published=False,
        miniature={"M": 1, "skew": 0},
    )
    for model, experts, top_k, width, inner in LAYERS
)
