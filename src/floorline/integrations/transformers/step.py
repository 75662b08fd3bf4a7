"""The decode step: one token for each sequence, run once as it is and then replayed as a CUDA graph."""

import contextlib
import threading
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from floorline.integrations.transformers import passes
from floorline.integrations.transformers.stores import Padding, Stores, Tokens


class Samplers:
    """The threads that are sampling tokens. While one thread captures, torch refuses random numbers to all others."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # held through a capture
        self._threads: list[int] = []

    @contextlib.contextmanager
    def include_this_thread(self) -> Iterator[None]:
        with self.lock:
            self._threads.append(threading.get_ident())
        try:
            yield
        finally:
            with self.lock:
                self._threads.remove(threading.get_ident())

    @property
    def elsewhere(self) -> bool:
        return bool({*self._threads} - {threading.get_ident()})


SAMPLERS = Samplers()


class Lane:
    """The stream that runs all of one model's steps. Since they never overlap, their graphs share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream, self.lock = device, torch.cuda.Stream(device), threading.Lock()
        self._latest: torch.cuda.CUDAGraph | None = None  # a pool ends with its last graph

    def capture(self, step: "Step") -> torch.cuda.CUDAGraph:
        """Capture on the current stream. `torch.cuda.graph` would first wait for the GPU and empty the allocator."""
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=self._latest.pool() if self._latest else None, capture_error_mode="relaxed")
        try:
            step.run()
        finally:
            graph.capture_end()
        self._latest = graph
        return graph


class Step:
    """Steps over one cache, for as long as its stores have room and each new token is unmasked.

    `start` returns at once, and the caller's stream goes on beside the step until `finish` or `cancel`.
    """

    def __init__(
        self, stores: Stores, batch: int, positions: Tensor, padding: Padding | None, lane: Lane | None
    ) -> None:
        head = stores.decoder.head.weight
        self.stores, self.lane, self.length = stores, lane, stores.length
        self.shown = None if padding is None else padding.shown
        self.ids = torch.empty(batch, dtype=torch.int64, device=head.device)
        self.positions, self.logits = positions.clone(), head.new_empty(batch, len(head))
        self._spans = stores.begin_steps(padding)
        self._graph: torch.cuda.CUDAGraph | None = None
        self._has_run = False
        self._done: torch.cuda.Event | None = None

    @property
    def can_go_on(self) -> bool:
        """Whether the cache has room, and is as the last step left it."""
        return self.length == self.stores.length and self.stores.room > 0

    def continues(self, batch: int, positions: Tensor, padding: Padding | None) -> bool:
        """Return whether a call with these inputs is this step's next."""
        if (batch, positions.shape) != (len(self.ids), self.positions.shape) or not self.can_go_on:
            return False
        if padding is None or self.shown is None:
            return padding is None and self.shown is None
        earlier, since = np.split(padding.shown, [self.shown.shape[1]], 1)
        return bool(since.all()) and np.array_equal(earlier, self.shown)

    def run(self) -> None:
        decoder = self.stores.decoder
        products = passes.StepProducts() if len(self.ids) <= passes.MAX_FUSED_ROWS else passes.PromptProducts()
        for span in self._spans:
            span.seq_lens.add_(1)
        tokens = Tokens(*passes.rotary_angles(decoder, self.positions), is_step=True, even_lengths=self.shown is None)
        self.positions += 1
        x = passes.run_blocks(passes.embed(decoder, self.ids), self.stores, tokens, products)
        products.head(x, decoder.norm, decoder.head, self.logits)

    def start(self, ids: Tensor) -> None:
        """Start the step of `ids` [batch], at the positions after those of the last."""
        self.ids.copy_(ids)
        if (lane := self.lane) is None:
            return self.run()
        with lane.lock:
            lane.stream.wait_stream(torch.cuda.current_stream(lane.device))
            with torch.cuda.stream(lane.stream):
                try:
                    self._launch(lane)
                finally:
                    self._done = lane.stream.record_event()

    def _launch(self, lane: Lane) -> None:
        if self._has_run and not self._graph:  # the first run compiles the kernels, and checks those that have to be
            with SAMPLERS.lock:
                self._graph = None if SAMPLERS.elsewhere else lane.capture(self)
        if self._graph:
            self._graph.replay()
        else:
            self.run()
        self._has_run = True

    def _join(self) -> None:
        if self.lane and self._done:
            torch.cuda.current_stream(self.lane.device).wait_event(self._done)

    def finish(self) -> Tensor:
        """Add the step's token to the cache. Return its logits [batch, 1, vocabulary], which the next overwrites."""
        self._join()
        self.stores.advance(1, is_step=True)
        self.length += 1
        return self.logits[:, None]

    def cancel(self) -> None:
        """Leave the cache without the step's token. The step cannot be used again."""
        self._join()
        self.length = -1
        for store in self.stores.each:
            store.take_back()
