"""`gqa_prefill` on SM90: `attention`'s streaming kernel, whose producer reads the cache."""

from floorline.kernels.attention.arguments import NO_WINDOW, score_factors
from floorline.kernels.attention.hopper.dequantize import KEY_HEADROOM
from floorline.kernels.attention.hopper.launch import Call, streaming_launches
from floorline.kernels.gqa_decode.addressing import _scale_strides, lse_unit
from floorline.kernels.gqa_decode.checks import MAX_KEYS
from floorline.kernels.gqa_prefill.plan import Args, Plan, Problem, as_attention, as_streaming
from floorline.kernels.runtime.launch import Launch


def _scale_block(args: Args) -> int:
    """Return the tokens that share INT8 scales. A whole page counts as the most, so that its size compiles nothing."""
    if not args.k_scale or len(args.k_scale.shape) < 4:
        return 0
    return args.k_cache.shape[1] // blocks if (blocks := args.k_scale.shape[1]) > 1 else MAX_KEYS


def launches(problem: Problem, plan: Plan, args: Args) -> list[Launch]:
    scale, cap_scale = score_factors(problem.head_size, args.sm_scale, args.softcap)
    if problem.cache == "int8":  # whose keys the kernel has scaled down
        gain = 1 / KEY_HEADROOM.value
        scale, cap_scale = (scale * gain, None) if cap_scale is None else (scale, cap_scale * gain)
    lse = (args.lse, 0, 1, args.lse.strides[0] if args.lse else 0, lse_unit(args))
    pages = args.page_table.shape[1] if args.page_table else 1
    call = Call(
        *(args.q, args.k_cache, args.v_cache, args.output, lse, args.workspace),
        *(scale, args.sink, args.window or NO_WINDOW, cap_scale, args.cu_seqlens),
        kv_len=args.kv_indices.shape[0] if args.kv_indices else pages * args.k_cache.shape[1],
        seq_lens=args.seq_lens,
        page_table=args.page_table or args.kv_indices,
        kv_indptr=args.kv_indptr,
        first_key=args.first_key,
        cache=problem.cache,
        scales=tuple(each for scale in (args.k_scale, args.v_scale) for each in (scale, *_scale_strides(scale))),
        scale_block=_scale_block(args),
        dropped=args.dropped,
    )
    return streaming_launches(as_attention(problem), as_streaming(plan), call)
