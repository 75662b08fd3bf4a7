"""Run one model in two SGLang engines, with floorline's plugin and without, and compare their speed and their results.

    python tools/compare_sglang.py FOLDER --parts linear,gdn --attention-backend triton

FOLDER needs only a config.json, since the weights are random. Flags that are not listed here go to SGLang. Both engines
are on the GPU at once and take turns, so it needs room for two copies. Nothing leaves this machine.
"""

import argparse
import contextlib
import gzip
import json
import multiprocessing
import os
import random
import shlex
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

CONTEXT, STEPS, REPEATS = 1024, 48, 3
PREFILLS, BATCHES = (8000, 8192), (1, 8, 64)
FLAGS = f"""--load-format dummy --skip-tokenizer-init --host 127.0.0.1 --random-seed 0 --chunked-prefill-size 8192
--cuda-graph-bs-decode {" ".join(map(str, BATCHES))} --max-running-requests {max(BATCHES)} --max-total-tokens 81920"""
# Without SGLANG_HOST_IP, SGLang finds its address by connecting a socket to a public DNS server.
OFFLINE = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}


def _random_weights(model: torch.nn.Module) -> None:
    """Fill weights at a trained model's scale. SGLang's own, below 0.001, would give any kernel the same logits."""
    for name, weight in model.named_parameters():
        if weight.is_floating_point():
            generator = torch.Generator(weight.device).manual_seed(sum(name.encode()))
            weight.data.normal_(float(name.endswith("norm.weight")), 0.02, generator=generator)


if os.environ.get("COMPARE_SGLANG_ENGINE"):  # here, because the scheduler's process imports this file and runs no more
    from sglang.srt.model_loader import loader

    loader.initialize_dummy_weights = _random_weights


class Engine:
    """The measurements, in the process that holds an engine."""

    def __init__(self, flags: Sequence[str]) -> None:
        import sglang
        from sglang.srt.server_args import ServerArgs

        ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
        self._engine = sglang.Engine(server_args=ServerArgs.from_cli_args(parser.parse_args(flags)))
        self._random = random.Random(0)

    def _prompts(self, *lengths: int) -> list[list[int]]:
        return [self._random.choices(range(10_000), k=length) for length in lengths]

    def _generate(self, prompts: list[list[int]], tokens: int, **options: Any) -> list[Any]:
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        return self._engine.generate(input_ids=prompts, sampling_params=sampling, **options)

    def _ms(self, prompts: list[list[int]], tokens: int) -> float:
        began = time.perf_counter()
        self._generate(prompts, tokens)
        return 1e3 * (time.perf_counter() - began)

    def prefill_ms(self, length: int) -> float:
        return self._ms(self._prompts(length), 1)

    def decode_ms(self, batch: int) -> float:
        """Time a step as the difference of two runs whose prompts are in the prefix cache."""
        self._generate(prompts := self._prompts(*[CONTEXT] * batch), 1)
        return (self._ms(prompts, 2 + STEPS) - self._ms(prompts, 2)) / STEPS

    def log_probabilities(self) -> list[list[tuple[int, float]]]:
        """Return each new token and its log-probability, for mixed lengths and then for a repeated prefix."""
        self._random.seed(1)
        first, (tail,) = self._prompts(5, 64, 333, 1000), self._prompts(70)
        results = [*self._generate(first, 8, return_logprob=True)]
        results += self._generate([first[-1] + tail, first[2] + tail], 8, return_logprob=True)
        return [[(token, value) for value, token, _ in r["meta_info"]["output_token_logprobs"]] for r in results]

    def kernels_us(self, batch: int, length: int, tokens: int) -> Counter[str]:
        """Return the time in each kernel, for a batch of new prompts."""
        with tempfile.TemporaryDirectory() as folder:
            self._engine.start_profile(output_dir=folder, activities=["GPU"], with_stack=False)
            self._generate(self._prompts(*[length] * batch), tokens)
            self._engine.stop_profile()
            trace = json.loads(gzip.decompress(next(Path(folder).glob("*.json.gz")).read_bytes()))
        found: Counter[str] = Counter()
        for event in trace["traceEvents"]:
            if event.get("cat") == "kernel":
                found[event["name"][:70]] += event["dur"]
        return found


def _serve(pipe: Connection, parts: str, flags: Sequence[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:  # a file store, since torch's TCP store listens on every interface
        store = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store"}
        os.environ.update(OFFLINE | store, FLOORLINE_SGLANG=parts, COMPARE_SGLANG_ENGINE="1")
        began = time.perf_counter()
        engine = Engine(flags)
        pipe.send(time.perf_counter() - began)
        with contextlib.suppress(EOFError):  # the way to stop; SGLang shuts its engine down at exit
            while True:
                method, *arguments = pipe.recv()
                pipe.send(getattr(engine, method)(*arguments))


class Remote:
    """An engine in a process of its own, since the plugin is loaded once."""

    def __init__(self, parts: str, flags: Sequence[str]) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        context.Process(target=_serve, args=(theirs, parts, flags)).start()
        theirs.close()

    def __call__(self, *request: Any) -> Any:
        self.pipe.send(request)
        return self.pipe.recv()


def disagreement(first: Sequence[Sequence[tuple[int, float]]], second: Sequence[Sequence[tuple[int, float]]]) -> str:
    """Compare each sequence up to its first token that differs."""
    gaps = []
    for ours, theirs in zip(first, second, strict=True):
        for (token, value), (other_token, other_value) in zip(ours, theirs, strict=True):
            if token != other_token:
                break
            gaps.append(abs(value - other_value))
    same = f"{len(gaps)} of {sum(map(len, first))} tokens alike"
    return (
        f"{same}; log-probabilities differ by {statistics.fmean(gaps):.4f}, at most {max(gaps):.4f}" if gaps else same
    )


def _race(stock: Remote, ours: Remote, label: str, *request: Any) -> None:
    turns = [(stock(*request), ours(*request)) for _ in range(1 + REPEATS)][1:]
    before, after = map(statistics.median, zip(*turns, strict=True))
    print(f"{label:<18}{before:9.3f} ms without, {after:9.3f} with: {before / after:.3f}")


def _profile(stock: Remote, ours: Remote, label: str, *shape: int) -> None:
    before, after = stock("kernels_us", *shape), ours("kernels_us", *shape)
    print(f"{label}: {before.total():,.0f} us in kernels without, {after.total():,.0f} with. Those that differ:")
    for name, us in (before | after).most_common():
        if abs(before[name] - after[name]) > 0.1 * us and us > 0.002 * before.total():
            print(f"  {before[name]:10,.0f} {after[name]:10,.0f}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--parts", default="1", help="the value of FLOORLINE_SGLANG")
    parser.add_argument("--yardstick", metavar="FLAGS", help="for a third engine without us, as a measure of agreement")
    options, theirs = parser.parse_known_args()
    flags = ["--model-path", options.folder, *FLAGS.split(), *theirs]
    settings = [("0", flags), (options.parts, flags)]
    if options.yardstick:
        settings.append(("0", [*flags, *shlex.split(options.yardstick)]))
    engines = [Remote(parts, [*each, "--nccl-port", str(29611 + i)]) for i, (parts, each) in enumerate(settings)]
    try:
        print("Start-up, side by side:", ", ".join(f"{engine.pipe.recv():.0f} s" for engine in engines))
        (stock, ours, *_), (plain, *others) = engines, [engine("log_probabilities") for engine in engines]
        for label, other in zip(("With us", "The yardstick"), others, strict=False):
            print(f"{label}: {disagreement(plain, other)}")
        for batch in BATCHES:
            _race(stock, ours, f"decode, batch {batch}", "decode_ms", batch)
        for length in PREFILLS:
            _race(stock, ours, f"prefill of {length}", "prefill_ms", length)
        _profile(stock, ours, "32 steps at batch 8", 8, 8, 32)
        _profile(stock, ours, f"A prefill of {PREFILLS[0]}", 1, PREFILLS[0], 1)
    finally:
        for engine in engines:
            engine.pipe.close()


if __name__ == "__main__":
    main()
