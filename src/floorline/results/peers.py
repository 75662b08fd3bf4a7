"""What a peer's name says about it: whose code it is, and whether beating it means anything."""

import re

_LIBRARY = re.compile(
    r"(?<![\w.])(cuBLAS|cuDNN|FlashAttention-\d|FlashMLA|flex_attention|Humming|NATTEN|SGLang|torch\.compile|torch\.topk)\b"
)
# Eager PyTorch makes a pass over memory for each operator, and a definition's reference is written to be read.
_UNTUNED = ("PyTorch", "plain PyTorch reference")


def short_name(peer: str) -> str:
    """Without the way in which it was called: "Humming" for "Humming FP8 unsplit"."""
    return " + ".join(_LIBRARY.findall(peer)) or peer


def is_rival(peer: str) -> bool:
    """Whether it is a tuned kernel that is not ours."""
    return peer not in _UNTUNED and not peer.startswith("floorline")
