from floorline import ops
from support.examples.example import Example
from support.kernels import inputs_of

PREFILL = "gqa_prefill_batched_h32_kv8_d128_ps16"


def _paged(length, seed, device):
    axes = {"num_qo_heads": 4, "num_kv_heads": 2, "head_dim": 64, "batch_size": 2, "len_indptr": 3}
    inputs = inputs_of(PREFILL, seed, device, **axes, total_q=length, num_pages=14, num_kv_indices=12)
    inputs["cu_seqlens"] = inputs.pop("qo_indptr")
    return inputs | {"return_lse": True}


EXAMPLES = (Example("gqa_prefill", ops.gqa_prefill, PREFILL, _paged, length=21),)
