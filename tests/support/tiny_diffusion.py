"""Configs of diffusers' models that are small enough for a CPU, and a shape for each."""

_HEADS = {"num_attention_heads": 2, "attention_head_dim": 64, "num_layers": 1, "in_channels": 8}
_AXES = {"axes_dims_rope": [16, 24, 24]}
_IMAGE = {"height": 64, "width": 96, "text": 7}
_AUDIO = {"audio_num_attention_heads": 1, "audio_cross_attention_dim": 64, "audio_in_channels": 8}

TINY = {
    "flux": (
        {"_class_name": "FluxTransformer2DModel", "num_single_layers": 1, "joint_attention_dim": 16} | _HEADS | _AXES,
        _IMAGE,
    ),
    "wan": (
        {"_class_name": "WanTransformer3DModel", "text_dim": 16, "ffn_dim": 32, "freq_dim": 16} | _HEADS,
        _IMAGE | {"frames": 5},
    ),
    "ltx2": (
        {"_class_name": "LTX2VideoTransformer3DModel", "cross_attention_dim": 128, "caption_channels": 16}
        | _HEADS
        | _AUDIO,
        _IMAGE | {"frames": 17, "padding": 4},
    ),
    "qwen_image": (
        {"_class_name": "QwenImageTransformer2DModel", "joint_attention_dim": 16} | _HEADS | _AXES,
        _IMAGE | {"padding": 4},
    ),
    "qwen_image21": (
        {"_class_name": "QwenImage21Transformer2DModel", "context_in_dim": 16} | _HEADS | _AXES,
        _IMAGE | {"padding": 4, "references": 2},
    ),
    "decoder": (
        {
            "_class_name": "LTX2VideoDiffusionDecoderModel",
            "latent_channels": 8,
            "decoder_stage_channels": [64] * 5,
            "decoder_stage_depths": [1] * 5,
            "decoder_stage_kernels": [[3, 1, 1], *[[3, 1, 3]] * 3],
            "decoder_upsample_channel_reductions": [1] * 4,
            "decoder_stage5_kernel": [5, 3, 7],
            "decoder_t_emb_dim": 16,
        },
        {"frames": 9, "height": 32, "width": 64},
    ),
}
