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
from floorline.kernels.grouped_gemm_fp8_fp4.peers import humming_layer, humming_tuning
from floorline.kernels.grouped_gemm_fp8_fp4.plan import WEIGHT_GROUP
from floorline.kernels.peers import FLASHINFER, HUMMING, TRITON_KERNELS, fastest
from floorline.kernels.planning import ceil_div

Tensors = dict[str, Tensor]
GLUE_BLOCK = 1024
REPACKED_EXPERTS = 8  # at a time, since repacking makes temporaries many times their size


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


def _padded(inputs: Inputs, width_unit: int, inner_unit: int) -> Tensors:
    """Pad D and I with weights of 0. `w13` and its scales become [E, 2, I, ...]."""
    width, inner = inputs["w2"].shape[1], inputs["w13"].shape[1] // 2
    more_width, more_inner = -width % width_unit, -inner % inner_unit
    padded = {}
    for suffix, per_byte, fill in (("", 2, 0), ("_scale", WEIGHT_GROUP, 127)):
        w13, w2 = inputs[f"w13{suffix}"].unflatten(1, (2, inner)), inputs[f"w2{suffix}"]
        padded[f"w13{suffix}"] = pad(w13, (0, more_width // per_byte, 0, more_inner), value=fill)
        padded[f"w2{suffix}"] = pad(w2, (0, more_inner // per_byte, 0, more_width), value=fill)
    return padded


_PACKED = ("w13", "w13_scale", "w2", "w2_scale")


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
        w, scale = inputs[name], inputs[f"{name}_scale"]
        layer = humming_layer(w, scale, fp8=False)
        tuning = humming_tuning(layer.humming_config, tokens * top_k, kind)

        def repack() -> None:
            layer.load_state_dict(humming_layer(w, scale, fp8=False).state_dict())

        resets.append(on_new_inputs({"w": w, "scale": scale}, repack, converted=True))
        routing: dict[str, Any] = {"expert_layout": tables["offsets"]}
        if indexed:
            blocks, refresh = _derived(inputs, ("ids",), lambda: _blocks_of_pairs(inputs, tuning["block_shape"][0]))
            routing = {**blocks, "top_k": rows_per_input}
            resets.append(refresh)
        settings = {"compute_config": json.dumps({"gemm_type": kind}), "tuning_config": [[0, 2**30, tuning]]}
        return functools.partial(layer, **routing, **settings)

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

    def swizzled(names: tuple[str, ...], warps: int = 0) -> Tensors:
        """The first expert is repeated at the end, since a ragged last step of K reads past the scales."""
        parts: dict[str, list[Tensor]] = {name: [] for name in names}
        for chosen in torch.arange(experts + 1, device=x.device).remainder(experts).split(REPACKED_EXPERTS):
            padded = _padded({name: inputs[name][chosen] for name in _PACKED}, WEIGHT_GROUP, 64)
            for name in names:
                plain = padded[name].transpose(1, 2).flatten(1, 2) if name.startswith("w13") else padded[name]
                parts[name].append(layout(name, warps).swizzle_data(plain.mT).mT)
        return {name: torch.cat(each)[:experts].mT for name, each in parts.items()}

    codes, repack = _derived(inputs, ("w13", "w2"), lambda: swizzled(("w13", "w2")))
    w13, w2 = (Packed(Storage(codes[name], layout(name, 0)), FP4, [experts, *sizes[name]]) for name in sizes)

    def with_warps(warps: int) -> Prepared:
        names = ("w13_scale", "w2_scale")
        scales, rescale = _derived(inputs, names, lambda: swizzled(names, warps))
        first, second = (
            ogs.PrecisionConfig(
                weight_scale=Packed(Storage(scales[name], layout(name, warps)), shape=[experts, k // WEIGHT_GROUP, n])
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

    def repacked() -> Tensors:
        made = {}
        for name, plain in _padded(inputs, 128, 128).items():
            plain = plain.flip(1).flatten(1, 2) if name.startswith("w13") else plain
            if name.endswith("_scale"):
                made[name] = fused_moe.interleave_moe_scales_for_sm90_mixed_gemm(plain, group_size=WEIGHT_GROUP)
            else:
                made[name] = fused_moe.interleave_moe_weights_for_sm90_mixed_gemm(plain, "fp4")
        return made

    def converted() -> Tensors:
        return {"x": pad(inputs["x"], (0, -inputs["x"].shape[1] % 128)), "ids": inputs["ids"].int()}

    (w, repack), (given, refresh) = _derived(inputs, _PACKED, repacked), _derived(inputs, ("x", "ids"), converted)

    def call() -> Tensor:
        out = torch.empty_like(given["x"])
        fused_moe.cutlass_fused_moe(
            *(given["x"], given["ids"], inputs["weights"], w["w13"], w["w2"], out.dtype),
            quant_scales=[w["w13_scale"].view(torch.int32), w["w2_scale"].view(torch.int32)],
            use_w4_group_scaling=True,
            tune_max_num_tokens=len(out),
            output=out,
        )
        return out

    with autotune():
        call()
    return Prepared(call, lambda: (repack(), refresh()), lambda out: out[:, : inputs["x"].shape[1]])


PEERS = (
    HUMMING.peer("Humming indexed", functools.partial(_humming, indexed=True)),
    HUMMING.peer("Humming sorted", functools.partial(_humming, indexed=False), suits=lambda n: n["M"] > 1),
    TRITON_KERNELS.peer("triton_kernels", _triton_kernels),
    FLASHINFER.peer("FlashInfer CUTLASS", _flashinfer),
)
