from floorline import ops
from support.examples.example import Example
from support.kernels import DEVICE, inputs_of

SMALL = "neighborhood_attention_3d_h8_d64_kt3_ky5_kx5"


def _build(length, seed, device):
    t, y, x = (7, 14, 19) if DEVICE.type == "cuda" else (4, 6, 7)
    inputs = inputs_of(SMALL, seed, device, B=length, T=t, Y=y, X=x, H=2 if DEVICE.type == "cuda" else 1)
    return {"q": inputs["q"], "k": inputs["k"], "v": inputs["v"], "kernel_size": (3, 5, 5)}


EXAMPLES = (Example("neighborhood", ops.neighborhood_attention_3d, SMALL, _build, length=2),)
