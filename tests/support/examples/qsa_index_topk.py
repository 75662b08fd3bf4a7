import torch

from floorline import ops
from support.examples.example import Example
from support.kernels import DEVICE, generator, inputs_of

QSA_INDEX = "qsa_index_topk_decode_qwen38_h4_d128_topk512_c4"
SIZE = 128 if DEVICE.type == "cuda" else 24  # the hopper kernels' size where they can run


def exact(lengths, seed, device, size=SIZE, page_size=16, heads=4, width=None):
    """Small whole numbers, so that every order of summing gives the same scores, and many are equal."""
    width = width or -(-max(lengths, default=1) // page_size)
    sizes = {"page_size": page_size, "head_dim": size, "num_heads": heads, "max_pages": width, "num_pages": width + 9}
    inputs = inputs_of(QSA_INDEX, seed, device, batch_size=len(lengths), **sizes)
    lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
    return inputs | {"q": inputs["q"].round(), "k_cache": inputs["k_cache"].round(), "context_lens": lengths}


def _build(length, seed, device):
    lengths = torch.randint(400, 641, (length,), generator=generator(seed, "cpu")).tolist()
    return exact([600, *lengths[1:]][:length], seed, device, width=40)


EXAMPLES = (Example("qsa_index_topk", ops.qsa_index_topk, QSA_INDEX, _build, length=2),)
