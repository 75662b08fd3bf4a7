import torch

from floorline import ops
from support.examples.example import Example
from support.kernels import generator, inputs_of

GDN = "gdn_decode_qk4_v8_d128_k_last"


def _gdn(length, seed, device, tokens=1, **more):
    sizes = {"seq_len": tokens, "num_q_heads": 1, "num_k_heads": 1, "num_v_heads": 2, "head_size": 48}
    return inputs_of(GDN, seed, device, batch_size=length, **sizes) | more


def _gdn_pooled(length, seed, device, inplace):
    indices = torch.randperm(length + 3, generator=generator(seed, device), device=device)[:length]
    indices[2:3] = -1
    pool = _gdn(length + 3, seed, device)["state"]
    return _gdn(length, seed, device, state=pool, state_indices=indices.int(), inplace=inplace)


def _gdn_several(length, seed, device):
    return _gdn(length, seed, device, tokens=2, qk_l2norm=True)


EXAMPLES = (
    Example("gdn_decode", ops.gdn_decode, GDN, _gdn),
    Example("gdn_decode-several-tokens", ops.gdn_decode, GDN, _gdn_several),
    Example("gdn_decode-no-state", ops.gdn_decode, GDN, lambda *a: _gdn(*a, state=None)),
    Example("gdn_decode-in-place", ops.gdn_decode, GDN, lambda *a: _gdn(*a, inplace=True), ("state",)),
    Example("gdn_decode-gathered", ops.gdn_decode, GDN, lambda *a: _gdn_pooled(*a, False)),
    Example("gdn_decode-pooled", ops.gdn_decode, GDN, lambda *a: _gdn_pooled(*a, True), ("state",)),
)
