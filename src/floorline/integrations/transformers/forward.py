"""The fast pass in the place of a model's `forward`: which calls it serves, and as a prefill or as a step."""

import math
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear
from transformers import Cache, PreTrainedModel
from transformers.modeling_utils import slice_logits_to_keep

from floorline.integrations.handle import Handle
from floorline.integrations.transformers import passes
from floorline.integrations.transformers.decoder import Declined, Decoder, describe, fingerprint
from floorline.integrations.transformers.experts import Experts, PackedExperts
from floorline.integrations.transformers.step import Lane, Step
from floorline.integrations.transformers.stores import DeltaStore, Padding, Stores, Tokens

_SERVED = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache", "use_cache", "logits_to_keep"}
_SERVED |= {"return_dict", "mm_token_type_ids", "image_grid_thw", "video_grid_thw"}  # those three only give positions
_CONFIG_FLAGS = ("output_attentions", "output_hidden_states", "output_router_logits")


class Call(NamedTuple):
    """A call of `forward` that can be served."""

    stores: Stores
    inputs: Tensor  # ids [batch, tokens], or their embeddings
    positions: Tensor  # as the model's rotary embedding takes them
    padding: Padding | None

    @property
    def is_step(self) -> bool:
        ends_shown = self.padding is None or bool(self.padding.shown[:, -1].all())
        return self.inputs.shape[1:] == (1,) and self.stores.length > 0 and ends_shown


class Session:
    """What is kept from one call to the next on one cache."""

    def __init__(self, stores: Stores) -> None:
        self.stores = stores
        self.step: Step | None = None
        blocks = stores.decoder.blocks
        recurrent = sum(isinstance(store, DeltaStore) for store in stores.each)
        routed = [block.mlp for block in blocks if isinstance(block.mlp, Experts)]
        experts = Counter(moe=sum(isinstance(mlp.experts, PackedExperts) for mlp in routed))
        self.most_rows = min((mlp.most_rows_in_step for mlp in routed), default=math.inf)
        self.prefill_ops = Counter(prefill=1, attention=len(blocks) - recurrent, gdn_prefill=recurrent) + experts
        self.step_ops = Counter(step=1, gqa_decode=len(blocks) - recurrent, gdn_decode=recurrent) + experts


def _padding(mask: Any, batch: int, positions: int, device: torch.device) -> Padding | None:
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.shape != (batch, positions):
        raise Declined("a mask that is not [batch, positions]")
    on_device = mask.to(device, torch.bool).contiguous()
    shown = on_device.cpu().numpy().copy()
    return None if shown.all() else Padding(shown, on_device)


def _positions(model: Any, given: Any, batch: int, start: int, tokens: int, device: torch.device) -> Tensor:
    if given is None:
        if getattr(model.model, "rope_deltas", None) is not None and model.model.rope_deltas.any():
            raise Declined("no position_ids after an image")
        return torch.arange(start, start + tokens, device=device)[None]
    axes = (2, 3) if type(model).__name__.startswith("Qwen3_5") else (2,)
    if not (given.ndim in axes and given.shape[-1] == tokens and given.shape[-2] in (1, batch)):
        raise Declined("position_ids of another shape than the tokens")
    return (given[1:] if given.ndim == 3 and len(given) == 4 else given).to(device)  # of four, the first is for masks


class FastForward:
    """One model's fast pass. It holds the model's layers, but not the model, and of a cache only a weak reference."""

    def __init__(self, handle: Handle, new_cache: Callable[[PreTrainedModel], Cache]) -> None:
        self.handle, self.new_cache = handle, new_cache
        self.sessions: weakref.WeakKeyDictionary[Cache, Session] = weakref.WeakKeyDictionary()
        self._described: tuple[list[Any], Decoder | str] = [], ""
        self._lane: Lane | None = None

    def _decoder(self, model: PreTrainedModel) -> Decoder:
        if (now := fingerprint(model)) != self._described[0]:
            try:
                self._described = now, describe(model)
            except Declined as declined:
                self._described = now, str(declined)
        if isinstance(decoder := self._described[1], str):
            raise Declined(decoder)
        return decoder

    def _check_options(self, model: Any, arguments: dict[str, Any]) -> None:
        for name, value in arguments.items():
            is_empty = isinstance(value, dict) and all(each is None for each in value.values())
            if not (value is None or value is False or is_empty or name in _SERVED):
                raise Declined(name)
        config = model.config.get_text_config(decoder=True)
        for name in _CONFIG_FLAGS:
            if arguments.get(name) is None and getattr(config, name, False):
                raise Declined(name)
        if not getattr(config, "is_causal", True) or arguments.get("is_causal") is False:
            raise Declined("is_causal")
        wants_cache = config.use_cache if arguments.get("use_cache") is None else arguments["use_cache"]
        if not wants_cache:
            raise Declined("use_cache=False")
        if torch.is_grad_enabled():
            tensors = (*model.parameters(), arguments.get("inputs_embeds"))
            if any(tensor is not None and tensor.requires_grad for tensor in tensors):
                raise Declined("gradients")

    def accept(self, model: PreTrainedModel, arguments: dict[str, Any]) -> tuple[Cache, Session, Call]:
        """Check a call of `forward`, whose arguments are all named, or raise `Declined`."""
        self._check_options(model, arguments)
        decoder = self._decoder(model)
        weight, ids, embeddings = decoder.head.weight, arguments.get("input_ids"), arguments.get("inputs_embeds")
        if torch.is_autocast_enabled(weight.device.type):
            raise Declined("autocast")
        if weight.is_cuda and torch.cuda.is_current_stream_capturing():
            raise Declined("a graph capture of the caller's own")
        inputs = ids if embeddings is None else embeddings
        if (ids is None) == (embeddings is None) or not (isinstance(inputs, Tensor) and inputs.numel()):
            raise Declined("neither tokens nor embeddings, or both")
        if inputs.device != weight.device or (
            (inputs.ndim != 2 or inputs.dtype not in (torch.int32, torch.int64))
            if embeddings is None
            else (inputs.shape[2:] != weight.shape[1:] or inputs.dtype != weight.dtype)
        ):
            raise Declined("inputs of another shape, dtype or device than the model takes")
        cache = self.new_cache(model) if arguments.get("cache") is None else arguments["cache"]
        session = self.sessions.get(cache) if isinstance(cache, Cache) else None
        if session is None or session.stores.decoder is not decoder or session.stores.layers != cache.layers:
            session = Session(Stores(decoder, cache))
        (batch, tokens), start = inputs.shape[:2], session.stores.length
        padding = _padding(arguments.get("attention_mask"), batch, start + tokens, weight.device)
        positions = _positions(model, arguments.get("position_ids"), batch, start, tokens, weight.device)
        session.stores.check(batch, padding)
        if tokens == 1 and batch > session.most_rows:
            raise Declined("a large batch on bf16 experts")
        self.sessions[cache] = session
        return cache, session, Call(session.stores, inputs, positions, padding)

    def forget(self, cache: object) -> None:
        """Let go of a cache's buffers, which the stock code is about to replace."""
        if isinstance(cache, Cache):
            self.sessions.pop(cache, None)

    def run(self, session: Session, call: Call, logits_to_keep: Any, expected: float | None) -> Tensor:
        """Return an accepted call's logits. `expected` is the most tokens that will follow it, if that is known."""
        if not call.is_step:
            return self._prefill(session, call, logits_to_keep, expected or 0)
        if session.step and session.step.continues(len(call.inputs), call.positions, call.padding):
            session.step.positions.copy_(call.positions)
        else:
            self.new_step(session, len(call.inputs), call.positions, call.padding, expected)
        assert session.step
        session.step.start(call.inputs[:, 0])
        return slice_logits_to_keep(self.finish_step(session).clone(), logits_to_keep)

    def new_step(
        self, session: Session, batch: int, positions: Tensor, padding: Padding | None, expected: float | None
    ) -> None:
        session.step, device = None, positions.device
        session.stores.reserve(batch, 1, math.inf if expected is None else expected)
        if device.type == "cuda" and not (self._lane and self._lane.device == device):
            self._lane = Lane(device)
        session.step = Step(session.stores, batch, positions, padding, self._lane if device.type == "cuda" else None)

    def finish_step(self, session: Session) -> Tensor:
        assert session.step
        self.handle.served.update(session.step_ops)
        return session.step.finish()

    def _prefill(self, session: Session, call: Call, logits_to_keep: Any, expected: float) -> Tensor:
        stores, decoder, (batch, length) = call.stores, call.stores.decoder, call.inputs.shape[:2]
        session.step = None
        x = decoder.embedding(call.inputs) if call.inputs.ndim == 2 else call.inputs.clone()
        stores.reserve(batch, length, expected)
        tokens = Tokens(*passes.rotary_angles(decoder, call.positions), call.padding)
        x = passes.run_blocks(x.flatten(0, 1).contiguous(), stores, tokens, passes.PromptProducts())
        stores.advance(length)
        self.handle.served.update(session.prefill_ops)
        kept = slice_logits_to_keep(x.view(batch, length, -1), logits_to_keep)
        return linear(passes.normalize(kept, decoder.norm), *decoder.head)
