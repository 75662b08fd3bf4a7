import torch

from floorline import ops
from support.examples.example import Example
from support.kernels import DEVICE, inputs_of

GDN_PREFILL = "gdn_prefill_qk4_v8_d128_k_last"
SIZE = 128 if DEVICE.type == "cuda" else 24  # the hopper kernels' size where they can run


def packed(lengths, seed, device, size=SIZE, heads=(1, 2)):
    axes = {"num_q_heads": heads[0], "num_k_heads": heads[0], "num_v_heads": heads[1], "head_size": size}
    counts = {"total_seq_len": sum(lengths), "num_seqs": len(lengths), "len_cu_seqlens": len(lengths) + 1}
    bounds = torch.tensor([0, *lengths], device=device).cumsum(0)
    return inputs_of(GDN_PREFILL, seed, device, **axes, **counts) | {"cu_seqlens": bounds}


def _plain(length, seed, device):
    return packed([length // 3, length - length // 3], seed, device)


def _pooled(length, seed, device):
    pool = packed([0] * 5, seed, device)["state"]
    options = {"state": pool, "state_indices": torch.tensor([3, -1, 0], device=device), "inplace": True}
    return packed([length - length // 3, length // 3, 0], seed, device) | options


EXAMPLES = (
    Example("gdn_prefill", ops.gdn_prefill, GDN_PREFILL, _plain, length=7),
    Example("gdn_prefill-pooled", ops.gdn_prefill, GDN_PREFILL, _pooled, ("state",), length=7),
)
