"""The families, and their modules by role."""

import importlib
import importlib.util
from typing import Any, Literal

from floorline.kernels.spec_types import Builtin, Signature

FAMILIES = (
    "attention",
    "fused_gemv",
    "gdn_decode",
    "gdn_prefill",
    "gemm",
    "gqa_decode",
    "gqa_prefill",
    "grouped_gemm_fp8_fp4",
    "kv_int8",
    "moe",
    "moe_router",
    "neighborhood",
    "qsa_index_topk",
    "qsa_sparse_gqa_decode",
    "rmsnorm",
    "sparse_mla",
)


def module(family: str, role: Literal["spec", "plan", "cases", "models"]) -> Any:
    return importlib.import_module(f"floorline.kernels.{family}.{role}")


def signatures() -> list[Signature]:
    return [signature for family in FAMILIES for signature in module(family, "spec").SIGNATURES]


def builtins() -> list[Builtin]:
    return [builtin for family in FAMILIES for builtin in module(family, "spec").BUILTINS]


def models() -> list[Builtin]:
    """List the model set. A family adds to it by having a `models.py`."""
    having = (family for family in FAMILIES if importlib.util.find_spec(f"floorline.kernels.{family}.models"))
    return [entry for family in having for entry in module(family, "models").MODELS]
