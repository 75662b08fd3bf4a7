"""Gated DeltaNet decode in the model set: one token a sequence, and four as in speculative decoding."""

from floorline.kernels.gdn_decode.spec import GDN_DECODE, GDN_MTP
from floorline.kernels.spec_types import Builtin

VALUE_HEADS = {"Qwen3.5-35B": 32, "Qwen3.5-27B": 48}
_BATCHES = (1, 8, 64, 256)


def heads(value_heads: int) -> dict[str, int]:
    return {"num_q_heads": 16, "num_k_heads": 16, "num_v_heads": value_heads, "head_size": 128}


def _definitions(model: str, l2norm: bool) -> tuple[Builtin, Builtin]:
    count, scalars = VALUE_HEADS[model], {"scale": 128**-0.5} | ({"qk_l2norm": True} if l2norm else {})
    suffix = f"{'l2norm_' if l2norm else ''}qk16_v{count}_d128_k_last"
    ending = ", which normalises q and k." if l2norm else "."
    one = Builtin(
        f"gdn_decode_{suffix}",
        f"One decode step of {model}{ending}",
        GDN_DECODE,
        heads(count) | {"seq_len": 1},
        [{"batch_size": batch} for batch in _BATCHES],
        published=False,
        scalars=scalars,
    )
    several = Builtin(
        f"gdn_mtp_{suffix}",
        f"A step of {model} that verifies drafted tokens{ending}",
        GDN_MTP,
        heads(count),
        [{"batch_size": batch, "seq_len": 4, "pool_size": batch} for batch in _BATCHES],
        published=False,
        scalars=scalars,
        miniature={"batch_size": 1, "seq_len": 2, "pool_size": 2},
    )
    return one, several


MODELS = (
    *_definitions("Qwen3.5-35B", l2norm=False),
    *_definitions("Qwen3.5-27B", l2norm=False),
    *_definitions("Qwen3.5-35B", l2norm=True),
)
