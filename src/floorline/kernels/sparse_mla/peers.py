"""FlashMLA's SM90 kernels. Its decode reads V4's format alone, and its schedule is made outside the timed call."""

import functools
import importlib.util
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from floorline.kernels.case_types import Inputs, Prepared, on_new_inputs, with_unsigned_bytes
from floorline.kernels.formats.mla import CODE_BYTES, V4_BYTES, codes_and_scales, dequantize
from floorline.kernels.mla_cache.reference import store
from floorline.kernels.peers import FLASHMLA
from floorline.kernels.planning import ceil_div
from floorline.kernels.sparse_mla.plan import HEAD_DIM


@functools.cache
def _flash_mla() -> Any:
    """Load sgl-flash-mla's SM90 kernels. Importing it would load its SM100 ones too, which need a newer torch."""
    found: Any = importlib.util.find_spec("flash_mla")
    torch.ops.load_library(str(next(Path(found.submodule_search_locations[0]).glob("_C_legacy.*.so"))))
    return torch.ops.flash_mla_legacy


def _flash_prefill(inputs: Inputs) -> Prepared:
    arguments = (inputs["q"], inputs["kv"][:, None], inputs["indices"][:, None], inputs.get("sm_scale", HEAD_DIM**-0.5))
    call = functools.partial(
        _flash_mla().sparse_prefill_fwd, *arguments, HEAD_DIM, inputs.get("sink"), inputs.get("length")
    )
    return Prepared(call, finish=operator.itemgetter(0, 2, 1))  # it returns out, max_logits, lse


def _padded_like(cache: Tensor) -> Tensor:
    """Allocate as many slots in V4's format, in pages a whole number of tokens' codes apart, as FlashMLA needs."""
    pages, page_size, _ = cache.shape
    size, unit = page_size * V4_BYTES, CODE_BYTES[V4_BYTES]
    padded = cache.new_zeros(pages, ceil_div(size, unit) * unit)
    return padded[:, :size].unflatten(1, (page_size, V4_BYTES))


def _copy_as_v4(cache: Tensor, indices: Tensor, copy: Tensor) -> None:
    if cache.shape[2] == V4_BYTES:
        copy.copy_(cache)
        return
    listed = indices[indices >= 0].unique().long()
    tokens = cache[listed // cache.shape[1], listed % cache.shape[1]]
    store(dequantize(*codes_and_scales(tokens, "interleaved")), copy, listed, "split")


def _flash_decode(inputs: Inputs) -> Prepared:
    """Run FlashMLA on copies of both caches. They are made when the inputs change, and not between timed calls."""
    given, inputs, schedule = inputs, with_unsigned_bytes(inputs), [None, None]
    copies = {bits: _padded_like(inputs[f"cache{bits}"]) for bits in (8, 4)}
    views = {bits: copy.view(torch.float8_e4m3fn).unflatten(2, (1, V4_BYTES)) for bits, copy in copies.items()}
    first = (inputs["q"][:, None], views[8], inputs["indices8"][:, None], None, inputs.get("sink"))
    second = (views[4], inputs["indices4"][:, None], None, HEAD_DIM, inputs.get("sm_scale", HEAD_DIM**-0.5))
    forward = _flash_mla().sparse_decode_fwd

    def convert() -> None:
        for bits, copy in copies.items():
            _copy_as_v4(inputs[f"cache{bits}"], inputs[f"indices{bits}"], copy)

    def call() -> Any:
        return forward(*first, *schedule, *second)[:2]

    convert()
    schedule[:] = forward(*first, *schedule, *second)[2:]
    reset = on_new_inputs(given, convert, converted=True)
    return Prepared(call, reset, lambda returned: (returned[0][:, 0], returned[1][:, :, 0]))


def with_64_heads(prepare: Callable[[Inputs], Prepared], inputs: Inputs) -> Prepared:
    """Prepare FlashMLA, which takes heads in multiples of 64, on queries padded with zeros. Padding is not timed."""
    rows, heads, size = inputs["q"].shape
    if heads % 64 == 0:
        return prepare(inputs)
    padded = {"q": inputs["q"].new_zeros(rows, 64 * ceil_div(heads, 64), size)}
    if "sink" in inputs:
        padded["sink"] = inputs["sink"].new_zeros(padded["q"].shape[1])
    prepared: Any = prepare({**inputs, **padded})

    def pad() -> None:
        padded["q"][:, :heads] = inputs["q"]
        if "sink" in inputs:
            padded["sink"][:heads] = inputs["sink"]
        if prepared.reset:
            prepared.reset()

    def finish(returned: Any) -> tuple[Tensor, ...]:
        return tuple(each[:, :heads] for each in prepared.finish(returned))

    return Prepared(prepared.call, on_new_inputs(inputs, pad), finish)


PREFILL = FLASHMLA.peer("FlashMLA", functools.partial(with_64_heads, _flash_prefill))
DECODE = FLASHMLA.peer("FlashMLA, on its older FP8 format", functools.partial(with_64_heads, _flash_decode))
DECODE_V4 = FLASHMLA.peer("FlashMLA", functools.partial(with_64_heads, _flash_decode))
