"""Whole layers of MXFP4 experts from other libraries, all with bf16 activations.

Weights are repacked and padded before the clock starts. For Humming and triton_kernels so is the sort of the pairs by
expert, which favours them: a server runs it in every layer, as our op does.
"""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from floorline.kernels.case_types import Inputs, Prepared, on_new_inputs, with_unsigned_bytes
from floorline.kernels.grouped_gemm_fp8_fp4.peers import humming_tuning, humming_weights
from floorline.kernels.grouped_gemm_fp8_fp4.plan import WEIGHT_GROUP
from floorline.kernels.peers import FLASHINFER, HUMMING, TRITON_KERNELS, fastest
from floorline.kernels.planning import ceil_div

Tensors = dict[str, Tensor]
GLUE_BLOCK = 1024
FLASHINFER_MAX_TOKENS = 2**20  # one for all calls, since its tuner forgets a value that it has seen before another
REPACKED_BYTES = 2**28  # at a time, since repacking makes temporaries several times their size


def _derived(inputs: Inputs, names: tuple[str, ...], make: Callable[[], Tensors]) -> tuple[Tensors, Callable[[], None]]:
    """Return what `make` derives from these inputs, and a function that brings it up to date in place."""
    made = make()

    def convert() -> None:
        for name, value in make().items():
            made[name].copy_(value)

    return made, on_new_inputs({name: inputs[name] for name in names}, convert, converted=True)


def _sorted_pairs(inputs: Inputs) -> Tensors:
    ids = inputs["ids"].flatten().long()
    order, counts = ids.argsort(stable=True), ids.bincount(minlength=len(inputs["w13"]))
    tables = {"row_pairs": order, "pair_rows": order.argsort(), "counts": counts}
    return {name: value.int() for name, value in tables.items()} | {
        "offsets": pad(counts.cumsum(0), (1, 0)),
        "shares": inputs["weights"].flatten()[order],
    }


def _padded(name: str, plain: Tensor, width_unit: int, inner_unit: int) -> Tensor:
    """Pad D and I with weights of 0. `w13` and its scales become [E, 2, I, ...]."""
    per_byte, fill = (WEIGHT_GROUP, 127) if name.endswith("_scale") else (2, 0)
    row_unit, k_unit = (width_unit, inner_unit) if name.startswith("w2") else (inner_unit, width_unit)
    plain = plain if name.startswith("w2") else plain.unflatten(1, (2, -1))
    return pad(plain, (0, -plain.shape[-1] % (k_unit // per_byte), 0, -plain.shape[-2] % row_unit), value=fill)


def _repacked(
    inputs: Inputs, names: tuple[str, ...], repack: Callable[[str, Tensor], Tensor]
) -> tuple[Tensors, Callable[[], None]]:
    """Do `_derived` for weights, a few experts at a time. Zeros follow the last, since triton_kernels reads past it."""
    made: Tensors = {}

    def convert() -> None:
        for name in names:
            experts, step = len(inputs[name]), ceil_div(REPACKED_BYTES, inputs[name][0].numel())
            for first in range(0, experts, step):
                part = repack(name, inputs[name][first : first + step])
                if name not in made:
                    made[name] = part.new_zeros(experts + 1, *part.shape[1:])[:experts]
                made[name][first : first + step] = part

    convert()
    return made, on_new_inputs({name: inputs[name] for name in names}, convert, converted=True)


def _blocks_of_pairs(inputs: Inputs, block: int) -> Tensors:
    """Make the tables of Humming's indexed GEMM: each expert's pairs, padded to whole blocks."""
    ids, experts, tables = inputs["ids"].flatten().long(), len(inputs["w13"]), _sorted_pairs(inputs)
    ends = ((tables["counts"] + block - 1) // block).cumsum(0)
    places = pad(ends, (1, 0))[ids] * block + tables["pair_rows"] - tables["offsets"][ids]
    numbers = torch.arange(len(ids) // block + experts, device=ids.device)
    sorted_ids = ids.new_full((len(numbers) * block,), len(ids))
    sorted_ids[places] = torch.arange(len(ids), device=ids.device)
    expert_ids = torch.searchsorted(ends, numbers, right=True).clamp(max=experts - 1)
    return {"sorted_ids": sorted_ids.int(), "expert_ids": expert_ids.int(), "num_tokens_padded": ends[-1].int() * block}


def _humming(inputs: Inputs, indexed: bool) -> Prepared:
    """Run the layer as SGLang does: on pairs that the GEMMs gather and scatter, or on a sorted copy of the tokens."""
    from floorline.kernels.moe import peer_kernels

    inputs, kind = with_unsigned_bytes(inputs), "indexed" if indexed else "grouped_contiguous"
    x, (tokens, top_k), inner = inputs["x"], inputs["ids"].shape, inputs["w13"].shape[1] // 2
    tables, refresh = _derived(inputs, ("ids", "weights"), lambda: _sorted_pairs(inputs))
    resets, width, pair_rows = [refresh], x.shape[1], None if indexed else tables["pair_rows"]

    def projection(name: str, rows_per_input: int) -> Callable[[Tensor], Tensor]:
        weights = humming_weights(inputs[name], inputs[f"{name}_scale"], fp8=False)
        tuning = humming_tuning(weights.layer.humming_config, tokens * top_k, kind)
        resets.append(weights.refresh)
        routing: dict[str, Any] = {"expert_layout": tables["offsets"]}
        if indexed:
            blocks, refresh = _derived(inputs, ("ids",), lambda: _blocks_of_pairs(inputs, tuning["block_shape"][0]))
            routing = {**blocks, "top_k": rows_per_input}
            resets.append(refresh)
        settings = {"compute_config": json.dumps({"gemm_type": kind}), "tuning_config": [[0, 2**30, tuning]]}
        return functools.partial(weights.layer, **routing, **settings)

    gate_up, down = projection("w13", top_k), projection("w2", 1)

    def call() -> Tensor:
        rows, hidden, out = x, x.new_empty(tokens * top_k, inner), torch.empty_like(x)
        by_token, inner_block = (tokens, ceil_div(width, GLUE_BLOCK)), GLUE_BLOCK // 2
        if not indexed:
            rows = x.new_empty(tokens * top_k, width)
            peer_kernels.scatter_tokens[by_token](x, pair_rows, rows, width, top_k, GLUE_BLOCK)
        by_pair = (len(hidden), ceil_div(inner, inner_block))
        peer_kernels.silu_and_mul[by_pair](gate_up(rows), hidden, inner, inner_block, num_warps=2)
        peer_kernels.weighted_sum[by_token](down(hidden), pair_rows, inputs["weights"], out, width, top_k, GLUE_BLOCK)
        return out

    return Prepared(call, lambda: [reset() for reset in resets])


def _triton_kernels(inputs: Inputs) -> Prepared:
    """Run the layer as gpt-oss's own code does. Its activation adds 1 to `up`, which a bias takes away again."""
    from triton_kernels import matmul_ogs as ogs
    from triton_kernels.swiglu import swiglu_fn
    from triton_kernels.tensor import FP4, Storage, make_ragged_tensor_metadata
    from triton_kernels.tensor import Tensor as Packed
    from triton_kernels.tensor_details.layout import HopperMXScaleLayout, HopperMXValueLayout

    from floorline.kernels.moe import peer_kernels

    inputs = with_unsigned_bytes(inputs)
    x, (tokens, top_k), experts = inputs["x"], inputs["ids"].shape, len(inputs["w13"])
    tables, refresh = _derived(inputs, ("ids", "weights"), lambda: _sorted_pairs(inputs))
    width, inner = x.shape[1], ceil_div(inputs["w13"].shape[1], 128) * 64
    sizes = {"w13": (width, 2 * inner), "w2": (inner, width)}  # K and N
    bias = torch.tensor([0.0, -1.0], device=x.device).repeat(experts, inner)
    activation = ogs.FusedActivation(ogs.FnSpecs("swiglu", swiglu_fn, ("alpha", "limit"), reduction_n=2), (1.0, 1e30))

    def layout(name: str, warps: int) -> Any:
        shape = (experts, *sizes[name.removesuffix("_scale")])
        return HopperMXScaleLayout(shape, 1, warps) if name.endswith("_scale") else HopperMXValueLayout(shape, 1)

    def swizzled(name: str, plain: Tensor, warps: int = 0) -> Tensor:
        plain = _padded(name, plain, WEIGHT_GROUP, 64)
        plain = plain.transpose(1, 2).flatten(1, 2) if name.startswith("w13") else plain
        if name.endswith("_scale"):
            return layout(name, warps).swizzle_data(plain.mT).mT
        return peer_kernels.to_hopper_value_layout(plain)

    codes, repack = _repacked(inputs, ("w13", "w2"), swizzled)
    w13, w2 = (Packed(Storage(codes[name].mT, layout(name, 0)), FP4, [experts, *sizes[name]]) for name in sizes)

    def with_warps(warps: int) -> Prepared:
        names = ("w13_scale", "w2_scale")
        scales, rescale = _repacked(inputs, names, functools.partial(swizzled, warps=warps))
        first, second = (
            ogs.PrecisionConfig(
                weight_scale=Packed(
                    Storage(scales[name].mT, layout(name, warps)), shape=[experts, k // WEIGHT_GROUP, n]
                )
            )
            for name, (k, n) in zip(names, sizes.values(), strict=True)
        )
        gather = ogs.GatherIndx(tables["row_pairs"], tables["pair_rows"])
        scatter = ogs.ScatterIndx(tables["pair_rows"], tables["row_pairs"])

        def call() -> Tensor:
            schedule = make_ragged_tensor_metadata(tables["counts"], tokens * top_k)
            routing = ogs.RoutingData(tables["shares"], tables["counts"], experts, top_k, schedule)
            hidden = ogs.matmul_ogs(x, w13, bias, routing, gather, precision_config=first, fused_activation=activation)
            return ogs.matmul_ogs(hidden, w2, None, routing, None, scatter, second, gammas=tables["shares"])

        return Prepared(call, lambda: (refresh(), repack(), rescale()))

    return fastest(
        functools.partial(with_warps, warps) for warps in ((8, 4) if tokens * top_k <= 16 * experts else (8,))
    )


def _require_flashinfer_build() -> None:
    """Refuse to start a build of some hundred CUTLASS kernels, which would outlast any benchmark's time limit."""
    from flashinfer.jit.fused_moe import gen_cutlass_fused_moe_sm90_module

    if not gen_cutlass_fused_moe_sm90_module().is_compiled:
        build = "from flashinfer.jit.fused_moe import gen_cutlass_fused_moe_sm90_module as m; m().build_and_load()"
        raise RuntimeError(f"FlashInfer's CUTLASS MoE is not built yet; run python -c '{build}'")


def _flashinfer(inputs: Inputs) -> Prepared:
    """Run the CUTLASS kernel, autotuned. It takes the up rows first, and widths that are multiples of 128."""
    from flashinfer import autotune, fused_moe

    _require_flashinfer_build()
    inputs = with_unsigned_bytes(inputs)

    def interleaved(name: str, plain: Tensor) -> Tensor:
        plain = _padded(name, plain, 128, 128)
        plain = plain.flip(1).flatten(1, 2) if name.startswith("w13") else plain
        if name.endswith("_scale"):
            return fused_moe.interleave_moe_scales_for_sm90_mixed_gemm(plain, group_size=WEIGHT_GROUP)
        return fused_moe.interleave_moe_weights_for_sm90_mixed_gemm(plain, "fp4")

    def converted() -> Tensors:
        return {"x": pad(inputs["x"], (0, -inputs["x"].shape[1] % 128)), "ids": inputs["ids"].int()}

    w, repack = _repacked(inputs, ("w13", "w13_scale", "w2", "w2_scale"), interleaved)
    given, refresh = _derived(inputs, ("x", "ids"), converted)

    def call() -> Tensor:
        out = torch.empty_like(given["x"])
        fused_moe.cutlass_fused_moe(
            *(given["x"], given["ids"], inputs["weights"], w["w13"], w["w2"], out.dtype),
            quant_scales=[w["w13_scale"].view(torch.int32), w["w2_scale"].view(torch.int32)],
            use_w4_group_scaling=True,
            tune_max_num_tokens=FLASHINFER_MAX_TOKENS,
            output=out,
        )
        return out

    with autotune(tuning_buckets=(len(inputs["x"]),)):  # and not every size below it too
        call()
    return Prepared(call, lambda: (repack(), refresh()), lambda out: out[:, : inputs["x"].shape[1]])


PEERS = (
    HUMMING.peer("Humming indexed", functools.partial(_humming, indexed=True)),
    HUMMING.peer("Humming sorted", functools.partial(_humming, indexed=False), suits=lambda n: n["M"] > 1),
    TRITON_KERNELS.peer("triton_kernels", _triton_kernels),
    FLASHINFER.peer("FlashInfer CUTLASS", _flashinfer),
)
