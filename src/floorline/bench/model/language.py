"""A language model's benchmark: prefill, the decode step alone, and the whole of `generate`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from floorline.bench.model import random_decoder
from floorline.bench.model.job import ALLOWED_ERROR, Job, in_fp32
from floorline.bench.model.record import Measurement
from floorline.errors import InputError
from floorline.hardware.floor import floor
from floorline.integrations.transformers import Int8Cache, enable
from floorline.integrations.transformers.decoder import Decoder, describe

SHAPE = {"batch": 1, "prompt": 1024, "new": 256}
MORE_SHAPES = ({"batch": 16, "prompt": 2048}, {"batch": 16, "prompt": 4096}, {"prompt": 4096})
OURS = {"floorline": None, "floorline, INT8 cache": "int8"}
_CHECKED = (2, 96, 16)  # sequences, tokens in the prompt, and tokens after it
_INT8_ALLOWED_ERROR = 2 * ALLOWED_ERROR


def _prompt(model: Any, batch: int, tokens: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (batch, tokens), generator=torch.Generator().manual_seed(0)).to(
        model.device
    )


def _check(job: Job, model: Any) -> None:
    """Judge the logits of left-padded `generate`, for the tokens that it chose, beside the stock model's."""
    batch, tokens, new = _CHECKED
    ids = _prompt(model, batch, tokens)
    mask = torch.ones(batch, tokens + new - 1, dtype=torch.long, device=model.device)
    mask[0, : tokens // 4] = 0
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0), "logits_to_keep": new}
    options = {"max_new_tokens": new, "output_logits": True, "return_dict_in_generate": True}
    for solution, kv_cache in OURS.items():
        with enable(model, kv_cache=kv_cache) as handle:  # type: ignore[arg-type]
            output = model.generate(ids, attention_mask=mask[:, :tokens], **options)
        if handle.declined:
            raise InputError(f"--model: floorline declines this model: {', '.join(handle.declined)}")
        run = functools.partial(model, output.sequences[:, :-1], use_cache=False, **inputs)
        stock, experts, body = run().logits, model.config._experts_implementation, model.model
        model.config._experts_implementation = "eager"  # the grouped product has no fp32
        with in_fp32([body.embed_tokens, *body.layers, body.norm, model.lm_head]):
            exact = run().logits
        model.config._experts_implementation = experts
        allowed = _INT8_ALLOWED_ERROR if kv_cache else ALLOWED_ERROR
        job.check("logits", solution, torch.stack(output.logits, 1), stock, exact, allowed)


def _cache_bytes(cache: Any) -> int:
    """Count the keys and values, with the room to spare behind them."""
    if isinstance(cache, Int8Cache):
        return cache.nbytes
    assert isinstance(cache, DynamicCache)
    tensors = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    return sum(each.untyped_storage().nbytes() for each in tensors if each is not None)


def _floors_ms(job: Job, decoder: Decoder, shape: dict[str, int], int8: bool) -> dict[str, float]:
    """Give each piece of work its floor. A step's is that of the middle one."""
    batch, prompt, steps = shape["batch"], shape["prompt"], shape["new"] - 1
    prefill, step = (
        floor(random_decoder.work(decoder, batch, *tokens, int8), job.session.ceilings).us / 1e3
        for tokens in ((0, prompt), (prompt + steps // 2, 1))
    )
    return {"prefill": prefill, "step": step, "generate": prefill + steps * step}


def _time(job: Job, model: Any, shape: dict[str, int], solution: str, role: Any, **options: Any) -> list[Measurement]:
    """Time the first token, and all of them. A step is the difference, so it includes choosing the token."""
    ids, new, sizes = _prompt(model, shape["batch"], shape["prompt"]), shape["new"], dict[str, Any]()

    def generate(tokens: int) -> Callable[..., Any]:
        return functools.partial(
            model.generate, ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **options
        )

    times = {"prefill": job.time(generate(1), 5), "generate": job.time(generate(new), 3 if role != "peer" else 2)}
    if new > 1 and all("ms" in each for each in times.values()):
        times["step"] = {"ms": max(1e-6, (times["generate"]["ms"] - times["prefill"]["ms"]) / (new - 1))}
        if role != "peer":
            sizes["cache_bytes"] = _cache_bytes(generate(new)(return_dict_in_generate=True).cache)
    return [
        Measurement(
            work=work, axes=shape, solution=solution, role=role, **times[work] | (sizes if work == "generate" else {})
        )
        for work in ("prefill", "step", "generate")
        if work in times
    ]


def run(job: Job) -> None:
    shapes = job.chosen_shapes(SHAPE) or [SHAPE, *(SHAPE | each for each in MORE_SHAPES if job.full)]
    model = random_decoder.build(job.config, job.layers, job.session.device)
    _check(job, model)
    if job.check_only:
        return
    stock = f"transformers, {model.config._attn_implementation}"
    ours: list[tuple[Measurement, Any]] = []
    for shape in shapes:
        job.measurements += _time(job, model, shape, stock, "peer")
        for solution, kv_cache in OURS.items():
            with enable(model, kv_cache=kv_cache) as handle:  # type: ignore[arg-type]
                found = _time(job, model, shape, solution, "variant" if kv_cache else "ours")
            job.measurements += found
            ours += [(each, kv_cache) for each in found]
            job.notes += [f"{solution} declined {count:,} calls: {reason}" for reason, count in handle.declined.items()]
    if job.full and job.session.on_gpu:
        for shape in shapes:
            static = {"cache_implementation": "static", "max_cache_len": shape["prompt"] + shape["new"]}
            try:
                job.measurements += _time(job, model, shape, f"{stock}, static cache, compiled", "peer", **static)
            except Exception as error:  # a peer that cannot run is reported, and ends nothing
                job.notes.append(
                    f"The compiled static cache failed at {shape}: {str(error).partition(chr(10))[0][:200]}"
                )
    else:
        job.notes.append("On a GPU, --full adds transformers' compiled static cache, which takes minutes to compile.")
    with enable(model):  # last, since the timer of the ceilings slows every later launch
        for each, kv_cache in ours:
            each.floor_ms = _floors_ms(job, describe(model), each.axes, bool(kv_cache))[each.work]
