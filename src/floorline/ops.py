"""The kernel library's public names."""

from floorline.kernels.attention.op import attention, block_causal_attention
from floorline.kernels.formats.experts import quantize_weights_fp4
from floorline.kernels.formats.mla import pack_mla_kv, unpack_mla_kv
from floorline.kernels.fused_gemv.op import rmsnorm_gemv, swiglu_gemv
from floorline.kernels.gdn_decode.op import gdn_decode
from floorline.kernels.gdn_prefill.op import gdn_prefill
from floorline.kernels.gemm.op import gemm
from floorline.kernels.gqa_decode.op import gqa_decode
from floorline.kernels.gqa_prefill.op import gqa_prefill
from floorline.kernels.grouped_gemm_fp8_fp4.op import grouped_gemm_fp8_fp4
from floorline.kernels.kv_cache.cache import Int8KVCache
from floorline.kernels.kv_int8.op import dequantize_kv, quantize_kv
from floorline.kernels.mla_cache.op import store_mla_kv
from floorline.kernels.moe.op import moe
from floorline.kernels.moe_router.op import moe_router
from floorline.kernels.neighborhood.op import neighborhood_attention_3d
from floorline.kernels.qsa_index_topk.op import qsa_index_topk
from floorline.kernels.qsa_sparse_gqa_decode.op import qsa_sparse_gqa_decode
from floorline.kernels.quantize_fp8.op import quantize_activations_fp8
from floorline.kernels.rmsnorm.op import rmsnorm
from floorline.kernels.runtime.overrides import use
from floorline.kernels.runtime.warmup import warmup
from floorline.kernels.sparse_mla.op import mixed_mla_decode, sparse_mla_prefill

__all__ = [
    "Int8KVCache",
    "attention",
    "block_causal_attention",
    "dequantize_kv",
    "gdn_decode",
    "gdn_prefill",
    "gemm",
    "gqa_decode",
    "gqa_prefill",
    "grouped_gemm_fp8_fp4",
    "mixed_mla_decode",
    "moe",
    "moe_router",
    "neighborhood_attention_3d",
    "pack_mla_kv",
    "qsa_index_topk",
    "qsa_sparse_gqa_decode",
    "quantize_activations_fp8",
    "quantize_kv",
    "quantize_weights_fp4",
    "rmsnorm",
    "rmsnorm_gemv",
    "sparse_mla_prefill",
    "store_mla_kv",
    "swiglu_gemv",
    "unpack_mla_kv",
    "use",
    "warmup",
]
