"""What `enable` does around transformers' own `generate`, whose loop it keeps.

After each token that loop waits for the GPU, to learn whether to stop, and only then prepares the next call of
`forward`. So a stopping criterion that never stops anything starts the next step as soon as its token is queued. The
host's work then runs beside the step, and `forward` only has to collect the logits.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.hooks import RemovableHandle
from transformers import Cache, DynamicCache, PreTrainedModel, StoppingCriteria
from transformers.generation import GenerationMode

from floorline.integrations.handle import Handle
from floorline.integrations.transformers.decoder import Declined
from floorline.integrations.transformers.forward import Call, FastForward, Session
from floorline.integrations.transformers.patches import is_replaced
from floorline.integrations.transformers.step import SAMPLERS
from floorline.integrations.transformers.stores import Padding

_ONE_TOKEN_A_STEP = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
_LOOP = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_GENERATION: ContextVar["Generation | None"] = ContextVar("floorline_generation", default=None)


@contextlib.contextmanager
def _plain_tensors() -> Iterator[None]:
    """Make buffers that can be written both inside `inference_mode` and outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Generation(StoppingCriteria):
    """One call of `generate`. As a stopping criterion, it starts each step early."""

    def __init__(self, fast: FastForward | None, stock_loop: bool, streams: bool) -> None:
        self.fast, self.stock_loop, self.streams = fast, stock_loop, streams
        self.cache: Cache | None = None
        self.declined: str | None = None
        self.cache_is_seen = True  # by the caller, after `generate`
        self.max_length = self.most_positions = 0  # of the token ids, and of the cache
        self.session: Session | None = None  # if the last call of `forward` was served
        self.started = False
        self.at_end = contextlib.ExitStack()
        self._call: Call | None = None  # the last that was checked in full
        self._length = self._hooks = 0  # after it: the cache's length, and torch's count of all the hooks ever made

    def served(self, session: Session, call: Call) -> None:
        self.session, self._call = session, call
        self._length, self._hooks = session.stores.length, RemovableHandle.next_id

    def _may_start(self, session: Session, input_ids: Tensor) -> bool:
        if not self.stock_loop or self.started or input_ids.shape[1] >= self.max_length:
            return False
        if self._hooks != RemovableHandle.next_id or len(input_ids) > session.most_rows:  # `forward` may decline
            return False
        if session.step is None and self.streams:  # the first token should not wait for a step to be set up
            return False
        return not (session.stores.recurrent and self.cache_is_seen)  # a state cannot be taken back

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        session, call = self.session, self._call
        if not (session and call and self.fast and self._may_start(session, input_ids)):
            return False
        length, step = session.stores.length, session.step
        with _plain_tensors():
            if not (step and step.can_go_on):
                new, padding = length + 1 - self._length, call.padding
                if padding:
                    shown = np.pad(padding.shown, ((0, 0), (0, new)), constant_values=True)
                    padding = Padding(shown, pad(padding.on_device, (0, new), value=True))
                positions = call.positions[..., -1:] + new
                self.fast.new_step(session, len(input_ids), positions, padding, self.most_positions - length - 1)
            assert session.step
            session.step.start(input_ids[:, -1])
        self.started = True
        return False

    def end(self) -> None:
        self.at_end.close()
        if self.session and self.session.step:
            if self.started:
                self.session.step.cancel()
            self.session.step = None
        self.cache = self.session = self._call = None


class Hooks:
    """The methods that `enable` puts on a model. Each is given the model and the method that it stands in for."""

    def __init__(self, handle: Handle, fast: FastForward | None, int8_cache: Callable[..., Cache] | None) -> None:
        self.handle, self.fast, self.int8_cache = handle, fast, int8_cache

    def _generation(self) -> Generation | None:
        generation = _GENERATION.get()
        return generation if generation and generation.fast is self.fast else None

    def generate(self, model: PreTrainedModel, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        stock_loop = kwargs.get("custom_generate") is None and not any(is_replaced(model, name) for name in _LOOP)
        generation = Generation(self.fast, stock_loop, kwargs.get("streamer") is not None)
        token = _GENERATION.set(generation)
        try:
            return stock(*args, **kwargs)
        finally:
            _GENERATION.reset(token)
            generation.end()

    def prepare_cache(
        self,
        model: PreTrainedModel,
        stock: Callable[..., Any],
        generation_config: Any,
        model_kwargs: dict[str, Any],
        generation_mode: GenerationMode,
        batch_size: int,
        max_cache_length: int,
    ) -> None:
        given = model_kwargs.get("cache")
        stock(generation_config, model_kwargs, generation_mode, batch_size, max_cache_length)
        cache, is_plain = model_kwargs.get("cache"), generation_mode in _ONE_TOKEN_A_STEP
        if self.int8_cache and given is None and cache is not None:
            if type(cache) is DynamicCache and not (cache.offloading or generation_config.is_assistant):
                cache = model_kwargs["cache"] = self.int8_cache(model)
            else:
                self.handle.decline("kv_cache: generate was asked for another kind of cache")
        if (generation := self._generation()) and generation.cache is None:
            generation.cache, generation.most_positions = cache, max_cache_length
            generation.cache_is_seen = given is not None or generation_config.return_dict_in_generate
            if generation_config.do_sample:
                generation.at_end.enter_context(SAMPLERS.include_this_thread())
            if not is_plain or generation_config.is_assistant:
                generation.declined = "assisted generation" if is_plain else generation_mode.value.replace("_", " ")
            if given is not None:  # the inputs may be only the new tokens, which the length then counts from
                generation.most_positions += int(given.get_seq_length())

    def stopping_criteria(self, model: PreTrainedModel, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        criteria = stock(*args, **kwargs)
        if generation := self._generation():
            generation.max_length = criteria.max_length or 0
            # Before transformers' own criteria, whose kernels then run beside the step. A user's may edit the tokens.
            only_stock = all(type(each).__module__ == StoppingCriteria.__module__ for each in criteria)
            criteria = type(criteria)([generation, *criteria] if only_stock else [*criteria, generation])
        return criteria

    def forward(self, model: PreTrainedModel, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            self.handle.decline("fast pass: torch.compile")
            return stock(*args, **kwargs)
        names = [*inspect.signature(stock).parameters][: len(args)] if args else []
        arguments = dict(zip(names, args, strict=False), **kwargs)
        if len(arguments) != len(args) + len(kwargs):
            return stock(*args, **kwargs)  # for its error
        if arguments.get("cache") is None and "past_key_values" in arguments:
            arguments["cache"] = arguments.pop("past_key_values")
        try:
            return self._serve(model, arguments)
        except Declined as declined:
            self.handle.decline(f"fast pass: {declined}")
        assert self.fast
        self.fast.forget(arguments.get("cache"))
        return stock(*args, **kwargs)

    @torch.compiler.disable
    def _serve(self, model: PreTrainedModel, arguments: dict[str, Any]) -> Any:
        assert self.fast
        generation, cache = self._generation(), arguments.get("cache")
        if generation and (cache is None or generation.cache is not cache):
            generation = None  # a logits processor's own call, say
        if generation and generation.session and generation.started:
            generation.started, session = False, generation.session
            with _plain_tensors():
                logits = self.fast.finish_step(session)
        else:
            if generation:
                generation.session = None
                if generation.declined:
                    raise Declined(generation.declined)
            cache, session, call = self.fast.accept(model, arguments)
            expected = generation and generation.most_positions - session.stores.length - call.inputs.shape[1]
            with _plain_tensors():
                logits = self.fast.run(session, call, arguments.get("logits_to_keep", 0), expected)
            if generation:
                generation.served(session, call)
        result = session.stores.decoder.result(logits=logits, cache=cache)
        as_dict = model.config.return_dict if arguments.get("return_dict") is None else arguments["return_dict"]
        return result if as_dict else result.to_tuple()
