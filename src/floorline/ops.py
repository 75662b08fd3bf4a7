"""The kernel library's public names."""

from floorline.kernels.attention.op import attention, block_causal_attention
from floorline.kernels.gdn_decode.op import gdn_decode
from floorline.kernels.gemm.op import gemm
from floorline.kernels.gqa_decode.op import gqa_decode
from floorline.kernels.kv_cache.cache import Int8KVCache
from floorline.kernels.kv_int8.op import dequantize_kv, quantize_kv
from floorline.kernels.rmsnorm.op import rmsnorm
from floorline.kernels.runtime.scope import use
from floorline.kernels.runtime.warmup import warmup

__all__ = [
    "Int8KVCache",
    "attention",
    "block_causal_attention",
    "dequantize_kv",
    "gdn_decode",
    "gemm",
    "gqa_decode",
    "quantize_kv",
    "rmsnorm",
    "use",
    "warmup",
]
