"""Prefill over a KV cache in plain torch: decode's reference, on any number of tokens a sequence."""

import math
from typing import Any

from torch import Tensor

from floorline.kernels.gqa_decode.reference import attend_rows


def prefill(q: Tensor, k_cache: Tensor, v_cache: Tensor, cu_seqlens: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp in base e."""
    return attend_rows(q, k_cache, v_cache, cu_seqlens.clamp(0, len(q)).tolist(), **options)


def paged_prefill(
    *,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor | None = None,
    seq_lens: Tensor | None = None,
    sm_scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output, and the log-sum-exp in base 2."""
    if kv_last_page_len is not None:  # some published definitions give it an entry too many
        seq_lens = (kv_indptr.diff() - 1) * k_cache.shape[1] + kv_last_page_len[: len(kv_indptr) - 1]
    options = {"seq_lens": seq_lens, "kv_indptr": kv_indptr, "kv_indices": kv_indices, "sm_scale": sm_scale}
    output, lse = prefill(q, k_cache, v_cache, qo_indptr, **options)
    return output, lse / math.log(2)
