import torch

from floorline import ops
from support.examples.example import Example
from support.kernels import generator, inputs_of

GQA, GQA_INT8 = "gqa_decode_h32_kv8_d128", "gqa_decode_int8_h32_kv8_d128"
GQA_PAGED = "gqa_paged_decode_h32_kv8_d128_ps1"


def _gqa(definition, size=64, **more):
    def build(length, seed, device):
        axes = {"num_qo_heads": 4, "num_kv_heads": 2, "head_dim": size, "kv_len": 320, "num_blocks": 5}
        pages = {"num_pages": 700, "len_indptr": length + 1, "num_kv_indices": 130 * length}
        inputs = inputs_of(definition, seed, device, batch_size=length, **axes, **pages)
        if definition != GQA_PAGED:
            inputs["seq_lens"] = torch.randint(320, (length,), generator=generator(seed, device), device=device).int()
        return inputs | more

    return build


def _fp8(length, seed, device):
    inputs = _gqa(GQA, softcap=20.0)(length, seed, device)
    inputs |= {name: inputs[name].to(torch.float8_e4m3fn) for name in ("k_cache", "v_cache")}
    scales = {name: torch.tensor([0.5, 1.5], device=device) for name in ("k_scale", "v_scale")}
    return inputs | scales | {"first_key": inputs["seq_lens"] // 3}


ANY_STRIDE = (("k_scale", "contiguous"), ("v_scale", "contiguous"))
EXAMPLES = (
    Example("gqa_decode", ops.gqa_decode, GQA, _gqa(GQA), length=2),
    Example("gqa_decode-portable", ops.gqa_decode, GQA, _gqa(GQA, size=40, window=200), length=2),
    Example("gqa_decode-int8", ops.gqa_decode, GQA_INT8, _gqa(GQA_INT8), length=2),
    Example("gqa_decode-fp8", ops.gqa_decode, GQA, _fp8, length=2, lenient=ANY_STRIDE),
    Example("gqa_decode-paged", ops.gqa_decode, GQA_PAGED, _gqa(GQA_PAGED, return_lse=True), length=2),
)
