"""SGLang's indexer, and two selections that are given the scores of our own scoring kernel."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from floorline.kernels.case_types import Inputs, Peer, Prepared, on_new_inputs
from floorline.kernels.peers import SGLANG
from floorline.kernels.planning import ceil_div
from floorline.kernels.qsa_index_topk.op import qsa_index_topk
from floorline.kernels.qsa_index_topk.plan import TOPK, score_stride
from floorline.kernels.runtime.planned_call import record_calls


def _scoring(inputs: Inputs) -> tuple[Callable[[], None], Tensor]:
    """Return a launch of the scoring kernel alone, and the scores that it fills in.

    It leaves those past a row's length, and all of a row that needs none. They are set here, untimed, to values that
    fall from block to block and stay below every score.
    """
    (call,) = record_calls(functools.partial(qsa_index_topk, **inputs), dry=True)
    rows, capacity, device = call.problem.length, max(call.problem.capacity, TOPK), inputs["q"].device
    workspace = -torch.arange(1.0, 1 + max(score_stride(call.problem), TOPK) * 9 // 8, device=device).repeat(rows, 1)
    tensors = [*call.tensors[:-1], workspace.view(torch.uint8).view(-1)]
    launches = [launch.through_triton(tensors) for launch in call.launches()[:-1]]

    def score() -> None:
        for launch in launches:
            launch()

    return score, workspace[:, :capacity]


def _torch_topk(inputs: Inputs) -> Prepared:
    """Select with `torch.topk`. Putting -1 in the unused places is not timed."""
    score, scores = _scoring(inputs)

    def call() -> Tensor:
        score()
        return scores.topk(TOPK, sorted=False).indices

    def finish(indices: Tensor) -> Tensor:
        return torch.where(indices < inputs["context_lens"][:, None], indices, -1).sort(descending=True).values.int()

    return Prepared(call, finish=finish)


def _sglang_topk(inputs: Inputs) -> Prepared:
    from sglang.kernels.ops.attention.fast_topk import fast_topk

    score, scores = _scoring(inputs)

    def call() -> Tensor:
        score()
        return fast_topk(scores, inputs["context_lens"], TOPK)

    return Prepared(call)


def _sglang(inputs: Inputs) -> Prepared:
    """Score in TileLang and select, as SGLang's decode does. An earlier kernel of its pads q to 8 heads, untimed."""
    from sglang.kernels.ops.attention.fast_topk import fast_topk
    from sglang.srt.layers.attention.qsa.mqa import tilelang_qsa_mqa_decode  # raises without TileLang

    q, cache, table, lengths = (inputs[name] for name in ("q", "k_cache", "page_table", "context_lens"))
    (rows, heads, size), capacity = q.shape, table.shape[1] * cache.shape[1]
    padded = q.new_zeros(rows, 8 * ceil_div(heads, 8), size)

    def call() -> Tensor:
        scores = tilelang_qsa_mqa_decode(padded, cache, table, lengths, capacity, min_scored_len=TOPK)
        return fast_topk(scores, lengths, TOPK)

    return Prepared(call, on_new_inputs(inputs, lambda: padded[:, :heads].copy_(q)))


PEERS = (
    Peer("our scores, torch.topk", _torch_topk),
    SGLANG.peer("our scores, SGLang top-k", _sglang_topk),
    SGLANG.peer("SGLang TileLang scores and top-k", _sglang),
)
