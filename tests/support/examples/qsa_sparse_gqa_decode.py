from floorline import ops
from support.examples.example import Example
from support.kernels import DEVICE, inputs_of

QSA_SPARSE = "qsa_sparse_gqa_decode_qwen38_h24_kv2_d256_topk512_c4"
SIZE = 64 if DEVICE.type == "cuda" else 24  # a size of the hopper kernel's where it can run


def _build(length, seed, device):
    sizes = {"num_qo_heads": 3, "num_kv_heads": 1, "head_dim": SIZE, "topk": 40, "max_pages": 5, "num_pages": 12}
    return inputs_of(QSA_SPARSE, seed, device, batch_size=length, **sizes)


EXAMPLES = (Example("qsa_sparse_gqa_decode", ops.qsa_sparse_gqa_decode, QSA_SPARSE, _build, length=2),)
