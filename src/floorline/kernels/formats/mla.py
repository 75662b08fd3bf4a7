"""DeepSeek's KV caches. A token is 512 values in groups, and a value is its code times its group's scale.

    format  model  codes                   group  scale                               bytes of a token
    fp8     V4.1   e4m3                    32     ue8m0, up2(max(amax / 448, 1e-4))   512 + 16
    fp4     V4.1   e2m1, in pairs          16     e4m3, clamp(amax / 6, 2^-9, 448)    256 + 32
    v4      V4     448 e4m3, then 64 bf16  64     ue8m0, up2(max(amax, 1e-4) / 448)   576 + 8, the last one unused

A page of P tokens is uint8 [P, bytes of a token] in either layout. `interleaved` keeps each token's scales behind its
codes. `split` has all the codes, and then all the scales; `v4` has no other. up2 rounds up to a power of two.
"""

import torch
from torch import Tensor

from floorline.kernels.formats.numbers import (
    E2M1_MAX,
    E4M3_MAX,
    decode_e2m1,
    decode_e4m3,
    decode_ue8m0,
    encode_e2m1,
    encode_e4m3,
    encode_ue8m0,
)
from floorline.kernels.runtime.tensor_meta import FLOAT_DTYPES, dtype_name

CHANNELS = 512
FP8_BYTES = 528
FP4_BYTES = 288
V4_BYTES = 584
TOKEN_BYTES = {"fp8": FP8_BYTES, "fp4": FP4_BYTES, "v4": V4_BYTES}
CODE_BYTES = {FP8_BYTES: 512, FP4_BYTES: 256, V4_BYTES: 576}  # by the bytes of a token
GROUP = {FP8_BYTES: 32, FP4_BYTES: 16, V4_BYTES: 64}
V4_SCALED = 448  # channels. The rest carry RoPE, and stay in bf16
LAYOUTS = ("interleaved", "split")


def require_layout(layout: object, token_bytes: int) -> None:
    if layout not in LAYOUTS:
        raise ValueError(f"layout: must be 'interleaved' or 'split', got {layout!r}")
    if token_bytes == V4_BYTES and layout != "split":
        raise ValueError(f"layout: a cache of {V4_BYTES} bytes a token is always split, so pass layout='split'")


def page_geometry(page_size: int, token_bytes: int, layout: str) -> tuple[int, int, int]:
    """Return, in bytes, the stride of slots' codes, where a page's scales start, and the stride of slots' scales."""
    codes = CODE_BYTES[token_bytes]
    if layout == "split":
        return codes, page_size * codes, token_bytes - codes
    return token_bytes, codes, token_bytes


def codes_and_scales(pages: Tensor, layout: str) -> tuple[Tensor, Tensor]:
    """Return views [..., P, bytes] of the codes and the scales in pages [..., P, bytes of a token]."""
    token_bytes = pages.shape[-1]
    codes = CODE_BYTES[token_bytes]
    if layout != "split":
        return pages[..., :codes], pages[..., codes:]
    page_size, flat, scales = pages.shape[-2], pages.flatten(-2), token_bytes - codes
    end = page_size * codes
    return flat[..., :end].unflatten(-1, (page_size, codes)), flat[..., end:].unflatten(-1, (page_size, scales))


def quantize(kv: Tensor, token_bytes: int) -> tuple[Tensor, Tensor]:
    """Return codes and scales. A scaled group that holds NaN or an infinity gets a scale of NaN and codes of 0."""
    groups = kv.float().unflatten(-1, (-1, GROUP[token_bytes]))
    amax = groups.abs().amax(-1, keepdim=True)
    finite = amax.isfinite()
    groups, amax = groups.where(finite, 0.0), amax.where(finite, 0.0)
    # On a GPU, torch divides by a Python number by multiplying with its rounded reciprocal.
    largest = amax.new_full((), E2M1_MAX if token_bytes == FP4_BYTES else E4M3_MAX)
    if token_bytes == FP4_BYTES:
        scales, nan = encode_e4m3((amax / largest).clamp(min=2.0**-9)), 0x7F
        codes = encode_e2m1(groups / decode_e4m3(scales))
    else:
        ratio = (amax / largest).clamp(min=1e-4) if token_bytes == FP8_BYTES else amax.clamp(min=1e-4) / largest
        scales, nan = encode_ue8m0(ratio), 0xFF
        codes = encode_e4m3(groups / decode_ue8m0(scales))
    codes, scales = codes.flatten(-2), scales.masked_fill(~finite, nan).squeeze(-1)
    if token_bytes == V4_BYTES:
        rope = kv[..., V4_SCALED:].bfloat16()
        bits = rope.view(torch.int16).masked_fill(rope.isnan(), 0x7FFF)  # conversions differ in which NaN they give
        codes, scales[..., -1] = torch.cat([codes[..., :V4_SCALED], bits.contiguous().view(torch.uint8)], -1), 0
    return codes, scales


def dequantize(codes: Tensor, scales: Tensor) -> Tensor:
    """Return fp32 values, which are exact in bf16 too."""
    unscaled = []
    if codes.shape[-1] == CODE_BYTES[FP4_BYTES]:
        values, factors = decode_e2m1(codes), decode_e4m3(scales)
    elif codes.shape[-1] == CODE_BYTES[FP8_BYTES]:
        values, factors = decode_e4m3(codes), decode_ue8m0(scales)
    else:
        values, factors = decode_e4m3(codes[..., :V4_SCALED]), decode_ue8m0(scales[..., :-1])
        unscaled = [codes[..., V4_SCALED:].clone(memory_format=torch.contiguous_format).view(torch.bfloat16).float()]
    scaled = (values.unflatten(-1, (factors.shape[-1], -1)) * factors[..., None]).flatten(-2)
    return torch.cat([scaled, *unscaled], -1) if unscaled else scaled


def _require_tokens(name: str, t: object, dtypes: tuple[torch.dtype, ...], widths: tuple[int, ...]) -> None:
    if not isinstance(t, Tensor):
        raise TypeError(f"{name}: must be a torch.Tensor, got {type(t).__name__}")
    if t.dtype not in dtypes:
        raise TypeError(f"{name}: dtype must be {' or '.join(map(dtype_name, dtypes))}, got {dtype_name(t.dtype)}")
    if t.ndim < 2 or t.shape[-1] not in widths:
        raise ValueError(f"{name}: shape must be [..., P, {' or '.join(map(str, widths))}], got {list(t.shape)}")


def pack_mla_kv(kv: Tensor, format: str, *, layout: str = "interleaved") -> Tensor:
    """Pack whole pages of a DeepSeek cache, in plain torch. `store_mla_kv` writes single tokens, with a kernel.

    Args:
        kv: [..., P, 512], bf16, fp16 or fp32.
        format: V4.1's "fp8" gives uint8 [..., P, 528] and its "fp4" [..., P, 288]. V4's "v4" gives [..., P, 584].
        layout: "interleaved" keeps each token's scales behind its codes, and "split" each page's. "v4" needs "split".

    A group of scaled channels that holds NaN or an infinity unpacks as NaN. FP4 saturates at 2688.
    """
    _require_tokens("kv", kv, FLOAT_DTYPES, (CHANNELS,))
    if format not in tuple(TOKEN_BYTES):
        raise ValueError(f"format: must be 'fp8' or 'fp4', or 'v4', got {format!r}")
    require_layout(layout, token_bytes := TOKEN_BYTES[format])
    parts = quantize(kv.detach(), token_bytes)
    if layout == "interleaved":
        return torch.cat(parts, -1)
    return torch.cat([part.flatten(-2) for part in parts], -1).unflatten(-1, (kv.shape[-2], token_bytes))


def unpack_mla_kv(cache: Tensor, *, layout: str = "interleaved") -> Tensor:
    """Return the exact values of pages uint8 [..., P, 528, 288 or 584], as bf16 [..., P, 512]. In plain torch."""
    _require_tokens("cache", cache, (torch.uint8,), tuple(CODE_BYTES))
    require_layout(layout, cache.shape[-1])
    return dequantize(*codes_and_scales(cache, layout)).bfloat16()
