"""Attention in the model set: causal prompts, unmasked images and video, and packed prompts."""

from floorline.kernels.attention.spec import CAUSAL, DENSE, NARROW_VALUES, RAGGED, WINDOWED, WITH_SINKS
from floorline.kernels.spec_types import Builtin, table


def _heads(heads: int, kv_heads: int, size: int) -> dict[str, int]:
    return {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": size}


def _prompts(*lengths: int) -> list[dict[str, int]]:
    return [{"batch_size": 1, "q_len": length} for length in lengths]


def _packed(tokens: int, sequences: int, **more: int) -> dict[str, int]:
    return {"total_q": tokens, "total_kv": tokens, "len_indptr": sequences + 1, **more}


_LLAMA = {"num_qo_heads": 32, "num_kv_heads": 8, "head_dim": 128}

MODELS = (
    *(
        Builtin(
            "causal_attention_h{}_kv{}_d{}".format(*heads),
            f"One prompt of {model}.",
            CAUSAL,
            _heads(*heads),
            _prompts(*lengths),
            published=False,
            miniature=_prompts(40)[0],
        )
        for model, heads, lengths in (
            ("Llama 3.1 8B", (32, 8, 128), (256, 1024, 4096, 16384)),
            ("Qwen3.5-35B", (16, 2, 256), (256, 1024, 4096, 16384)),
            ("Phi-3-mini", (32, 32, 96), (256, 4096, 16384)),
        )
    ),
    Builtin(
        "causal_attention_h64_kv8_d64_window128_sinks",
        "One prompt of gpt-oss, in a layer with a window.",
        WITH_SINKS,
        _heads(64, 8, 64),
        _prompts(256, 4096, 16384),
        published=False,
        scalars={"window": 128},
        miniature=_prompts(140)[0],
    ),
    Builtin(
        "causal_attention_h16_kv8_d256_window1024",
        "One prompt of Gemma 4 26B, in a layer with a window.",
        WINDOWED,
        _heads(16, 8, 256),
        _prompts(256, 4096, 16384),
        published=False,
        scalars={"window": 1024},
        miniature=_prompts(40)[0],
    ),
    Builtin(
        "mla_ragged_prefill_causal_h16_qk192_vo128",
        "One prompt of DeepSeek-V3, on one of eight tensor-parallel ranks.",
        NARROW_VALUES,
        {"num_qo_heads": 16, "num_kv_heads": 16, "head_dim": 192, "vo_dim": 128},
        [_packed(tokens, 1) for tokens in (256, 4096, 16384)],
        published=False,
        miniature=_packed(40, 1),
    ),
    *(
        Builtin(
            f"unmasked_attention_h{heads}_d{size}",
            description,
            DENSE,
            {"num_heads": heads, "head_dim": size},
            table("batch_size q_len kv_len", *shapes),
            published=False,
            miniature={"batch_size": 1, "q_len": 40, "kv_len": 50},
        )
        for description, heads, size, shapes in (
            ("Flux on 1024 x 1024 pixels and 512 tokens of text.", 24, 128, [(1, 4608, 4608)]),
            ("Wan 2.1 14B on 81 frames of 480p, and to its text.", 40, 128, [(1, 32760, 32760), (1, 32760, 512)]),
            ("A SigLIP vision encoder, on small images and a large one.", 16, 72, [(8, 1024, 1024), (1, 4096, 4096)]),
        )
    ),
    Builtin(
        "packed_causal_attention_h32_kv8_d128",
        "Packed prompts of Llama 3.1 8B: few long ones, and many short.",
        RAGGED,
        _LLAMA,
        [_packed(16384, sequences, skew=skew) for sequences in (4, 128) for skew in (0, 1)],
        published=False,
        miniature=_packed(50, 3, skew=1),
    ),
    Builtin(
        "gqa_ragged_prefill_causal_h32_kv8_d128",
        "Six captured batches of Llama 3.1 8B's prompts. Only their totals are published; the lengths are lognormal.",
        RAGGED,
        _LLAMA | {"skew": 1},
        [_packed(*each) for each in ((1, 1), (35, 1), (92, 5), (982, 15), (12571, 10), (13557, 25))],
        published=True,
        scalars={"sm_scale": 128**-0.5},
    ),
)
