"""A diffusion model's benchmark: one step of a transformer, or a whole decode, with each attention in turn."""

import collections
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.attention_dispatch import attention_backend
from torch import Tensor

from floorline.bench.model import diffusion_peers, random_diffusion
from floorline.bench.model.job import Job
from floorline.bench.model.random_diffusion import DECODER, FAMILIES, Shape, Steps, steps, twin
from floorline.bench.model.record import Measurement
from floorline.errors import InputError
from floorline.integrations.diffusers import enable

OURS = "floorline"
CHECKED_LAYERS = 2
ROUNDS = 9  # in each of which every solution runs, so that all meet the same clocks
STEADY_MS = 1200  # no round begins after the timed calls have taken this long
MOST_GRAPHS = 64  # of one block's code: a few shapes for each solution


def check(job: Job, shape: Shape) -> None:
    """Judge the model's first layers. The decoder's stock attention is the definition, which needs no mask."""
    model = random_diffusion.build(job.config, min(job.layers or CHECKED_LAYERS, CHECKED_LAYERS), job.session.device)
    ours = twin(model)
    if type(model).__name__ == DECODER:
        diffusion_peers.with_neighborhood(model, diffusion_peers.definition)
    with enable(ours) as handle:
        got = {work: step() for work, step in steps(ours, shape).items()}
    if handle.declined:
        raise InputError(f"--model: floorline declines this model: {', '.join(handle.declined)}")
    stock = {work: step() for work, step in steps(model, shape).items()}
    for work, step in steps(model.float(), shape).items():
        job.check(work, OURS, got[work], stock[work], step())


def _new_compiler() -> Callable[..., Any]:
    """Return Inductor as a compiler that shares no graphs with another, or one solution could run another's.

    Dynamo has no guard on diffusers' active backend, nor on a processor that lies beyond a graph break.
    """
    return functools.partial(torch._dynamo.lookup_backend("inductor"))


def _compile(model: Any, compiler: Callable[..., Any]) -> None:
    """Compile each block. The decoder's MLPs are left out, since each is a loop over hundreds of tiles."""
    if type(model).__name__ != DECODER:
        return model.compile_repeated_blocks(backend=compiler, dynamic=False)
    for block in model.modules():
        if type(block).__name__ in model._no_split_modules:
            block.mlp.forward = torch.compiler.disable(block.mlp.forward)
            block.compile(backend=compiler, dynamic=False)


def _under(backend: Any, step: Callable[[], Tensor]) -> Tensor:
    with attention_backend(backend):
        return step()


def solutions(model: Any, peers: dict[str, Any], shape: Shape, compiled: bool) -> dict[str, Steps]:
    """Return each solution's steps, on a twin of its own. `peers` are the decoder's attentions, or else backends."""

    def steps_of(prepare: Callable[[Any], object], compiler: Callable[..., Any], shape: Shape = shape) -> Steps:
        prepare(own := twin(model))
        if compiled:
            _compile(own, compiler)
        return steps(own, shape)

    # LTX-2's pipeline passes a text mask that hides nothing. We get it, and the peers are spared it.
    found = {OURS: steps_of(enable, _new_compiler(), shape | {"padding": 0})}
    shared = _new_compiler()  # the decoder's peers differ only in a call that is outside their graphs
    for name, peer in peers.items():
        if type(model).__name__ == DECODER:
            found[name] = steps_of(functools.partial(diffusion_peers.with_neighborhood, attend=peer), shared)
        else:
            stock = steps_of(id, _new_compiler())
            found[name] = {work: functools.partial(_under, peer, step) for work, step in stock.items()}
    return found


def _time(job: Job, name: str, step: Callable[[], Tensor]) -> dict[str, Any]:
    try:
        return job.time(step, 1)
    except (RuntimeError, ImportError) as error:
        if name == OURS:
            raise
        return {"skipped": f"{type(error).__name__}: {str(error).partition(chr(10))[0][:100]}"}


def race(job: Job, found: dict[str, Steps], shape: Shape, suffix: str = "") -> None:
    for work in found[OURS]:
        times, order = [], collections.deque(found)
        for _ in range(ROUNDS):
            times.append({name: _time(job, name, found[name][work]) for name in order})
            order.rotate()  # so that each takes every place in a round
            if sum(each.get("ms", 0) for turn in times for each in turn.values()) >= STEADY_MS:
                break
        for name in found:
            own = [each[name] for each in times]
            result = next((each for each in own if "skipped" in each), None)
            result = result or own[-1] | {"ms": statistics.median(each["ms"] for each in own)}
            role: Any = "ours" if name == OURS else "peer"
            job.measurements.append(Measurement(work=work + suffix, axes=shape, solution=name, role=role, **result))


def run(job: Job) -> None:
    random_diffusion.require_known(job.config)
    family = FAMILIES[job.config["_class_name"]]
    shapes = job.chosen_shapes(family.shape) or [family.shape]
    for shape in shapes:
        if min(shape["height"], shape["width"]) < 32:
            raise InputError(f"--shape: height and width are in pixels, and at least 32; got {shape}")
    small = {axis: min(size, family.checked.get(axis, size)) for axis, size in shapes[0].items()}
    try:
        check(job, small | family.extras)
    except ValueError as error:
        raise InputError(f"--shape: the model cannot take {small}: {error}") from None
    if job.check_only:
        return
    model = random_diffusion.build(job.config, job.layers, job.session.device)
    find_peers = diffusion_peers.neighborhoods if type(model).__name__ == DECODER else diffusion_peers.backends
    peers, notes = find_peers(job.session.device)  # once, since they keep their masks and their choice of tiles
    job.notes += notes
    for shape in shapes:
        race(job, solutions(model, peers, shape, compiled=False), shape)
        if job.full:
            with torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS):
                race(job, solutions(model, peers, shape, compiled=True), shape, ", compiled")
    if not job.full:
        job.notes.append("--full also times every solution with its blocks compiled.")
