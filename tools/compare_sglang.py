"""Run one model in two SGLang engines, with floorline's plugin and without, and compare their speed and their results.

    python tools/compare_sglang.py FOLDER --yardstick '--attention-backend triton'

FOLDER needs only a config.json, since the weights are random. Flags that are not listed here go to SGLang. The engines
are on the GPU at once and take turns, so it needs room for a copy each. Nothing leaves this machine.
"""

import argparse
import contextlib
import gzip
import json
import multiprocessing
import os
import random
import re
import shlex
import socket
import statistics
import tempfile
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

STEPS, STREAM_INTERVAL = 48, 16
PROFILED_STEPS, SPARE_STEPS = 8, 6  # the spare ones lie at each end, where the batch may not be whole
TURNS = {"decode": 4, "prefill": 10}
MIXED_LENGTHS = (1, 5, 17, 31, 64, 65, 130, 200, 333, 517, 1000, 2500)
WATCHED_TOKENS = list(range(100, 164))  # whose log-probabilities are compared at each step
FLAGS = "--load-format dummy --skip-tokenizer-init --host 127.0.0.1 --random-seed 0 --sleep-on-idle"
# Without SGLANG_HOST_IP, SGLang finds its address by connecting a socket to a public DNS server.
OFFLINE = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
# Which part a kernel belongs to, ours or SGLang's, unless both engines launch it equally often. The first match wins.
PARTS = {
    "gdn": "gdn|delta_?rule|l2norm|chunk_(fwd|local)|recompute_w_u",
    "qsa": "qsa|topk_kernel|^kernel_kernel|fa3_page_table|flash::|merge_splits|SmallIndex<int|Functor<int, int",
    "linear": "gemm|gemv|nvjet|splitKreduce|act_and_mul|nocast<at::native::direct_copy",
    "rest": "",
}

Steps = list[tuple[int, list[float]]]  # a sequence's new tokens, each with the watched log-probabilities


class Kernel(NamedTuple):
    end: float
    start: float
    name: str
    launch: int  # the same for all the kernels of one replay of a graph


class Profile(NamedTuple):
    us: defaultdict[str, float]
    launches: Counter[str]


def _random_weights(model: Any) -> None:
    """Fill weights at a trained model's scale. SGLang's own, below 0.001, would give any kernel the same logits."""
    import torch

    for name, weight in model.named_parameters():
        if weight.is_floating_point():
            generator = torch.Generator(weight.device).manual_seed(sum(name.encode()))
            weight.data.normal_(float(name.endswith("norm.weight")), 0.02, generator=generator)


if os.environ.get("COMPARE_SGLANG_ENGINE"):  # here, because the scheduler's process imports this file and runs no more
    from sglang.srt.model_loader import loader

    loader.initialize_dummy_weights = _random_weights


def _prompts(lengths: Sequence[int], seed: int | None) -> list[list[int]]:
    """Each seed has tokens of its own, so that its prompts hit no other's in the prefix cache."""
    generator, lowest = random.Random(seed), 0 if seed is None else 5000 * seed
    return [generator.choices(range(lowest, lowest + 5000), k=length) for length in lengths]


def _decode_prompts(batch: int, context: int) -> list[list[int]]:
    """One token more, since a recurrent state is reused only if it lies before the prompt's end."""
    return _prompts([context + 1] * batch, seed=1)


def busy(kernels: Sequence[Kernel], steps: int = 1) -> Profile:
    """Return a step's time in each kernel. Time in which several run counts once, for the first to end."""
    found, counted = Profile(defaultdict(float), Counter(kernel.name for kernel in kernels)), 0.0
    for end, start, name, _ in sorted(kernels):
        found.us[name] += (end - max(start, counted)) / steps
        counted = end
    return found


def decode_steps(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Cut whole decode steps out of a trace. Each replays a graph of the whole model, and the prefills come before."""
    launches = defaultdict(list)
    for kernel in kernels:
        launches[kernel.launch].append(kernel.start)
    most = max(map(len, launches.values()))
    replays = sorted(min(starts) for starts in launches.values() if 2 * len(starts) > most)
    began, ended = replays[-SPARE_STEPS - PROFILED_STEPS], replays[-SPARE_STEPS]
    return [kernel for kernel in kernels if began <= kernel.start < ended]


class Engine:
    """The measurements, in the process that holds an engine."""

    def __init__(self, flags: Sequence[str]) -> None:
        import sglang
        from sglang.srt.server_args import ServerArgs

        ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
        self._engine = sglang.Engine(server_args=ServerArgs.from_cli_args(parser.parse_args(flags)))

    def close(self) -> None:
        self._engine.shutdown()

    def _generate(self, prompts: list[list[int]], tokens: int, **options: Any) -> Any:
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True, "stream_interval": STREAM_INTERVAL}
        return self._engine.generate(input_ids=prompts, sampling_params=sampling, **options)

    def _trace(self, prompts: list[list[int]], tokens: int) -> list[Kernel]:
        with tempfile.TemporaryDirectory() as folder:
            self._engine.start_profile(output_dir=folder, activities=["GPU"], with_stack=False)
            self._generate(prompts, tokens)
            self._engine.stop_profile()
            events = json.loads(gzip.decompress(next(Path(folder).glob("*.json.gz")).read_bytes()))["traceEvents"]
        return [
            Kernel(event["ts"] + event["dur"], event["ts"], event["name"][:120], event["args"]["correlation"])
            for event in events
            if event.get("cat") == "kernel"
        ]

    def prefill_ms(self, length: int) -> float:
        prompts, began = _prompts([length], seed=None), time.perf_counter()
        self._generate(prompts, 1)
        return 1e3 * (time.perf_counter() - began)

    def prefill_kernels(self, length: int) -> Profile:
        return busy(self._trace(_prompts([length], seed=None), 1))

    def decode_ms(self, batch: int, context: int) -> float:
        """Time a step from the last request's stream, less its two ends, where the batch may not be whole."""
        tokens = STEPS + STREAM_INTERVAL * 3 // 2
        marks = [
            (count, time.perf_counter())
            for chunk in self._generate(_decode_prompts(batch, context), tokens, stream=True)
            if chunk["index"] == batch - 1
            and STREAM_INTERVAL <= (count := chunk["meta_info"]["completion_tokens"]) < tokens
        ]
        (first, began), (last, ended) = marks[0], marks[-1]
        return 1e3 * (ended - began) / (last - first)

    def decode_kernels(self, batch: int, context: int) -> Profile:
        trace = self._trace(_decode_prompts(batch, context), PROFILED_STEPS + 2 * SPARE_STEPS)
        return busy(decode_steps(trace), PROFILED_STEPS)

    def log_probabilities(self, seed: int) -> list[Steps]:
        """Generate for a batch of mixed lengths, and then for one that repeats the longest prompts as prefixes."""
        *first, tail = _prompts([*MIXED_LENGTHS, 70], seed)
        options = {"return_logprob": True, "token_ids_logprob": WATCHED_TOKENS}
        results = self._generate(first, 8, **options)
        repeats = self._generate([prompt + tail for prompt in first[-4:]], 8, **options)
        if not all(result["meta_info"]["cached_tokens"] for result in repeats):
            print("The prefix cache missed a repeated prefix.")
        return [
            [(token, [value for value, *_ in watched]) for (_, token, _), watched in zip(*steps, strict=True)]
            for info in (result["meta_info"] for result in [*results, *repeats])
            for steps in [(info["output_token_logprobs"], info["output_token_ids_logprobs"])]
        ]

    def memory_mib(self) -> float:
        """Return what the driver has given to this engine's processes, on the first GPU."""
        import psutil
        import pynvml

        pynvml.nvmlInit()
        family = {os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))}
        users = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
        return sum(user.usedGpuMemory or 0 for user in users if user.pid in family) / 2**20


def _serve(pipe: Connection, flags: Sequence[str], variables: dict[str, str]) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:  # a file store, since torch's TCP store listens on every interface
        store = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store"}
        os.environ.update(OFFLINE | store | variables, COMPARE_SGLANG_ENGINE="1")
        began = time.perf_counter()
        engine = Engine([*flags, "--nccl-port", str(port)])
        pipe.send(time.perf_counter() - began)
        with contextlib.closing(engine), contextlib.suppress(EOFError):  # the way to stop
            while True:
                method, *arguments = pipe.recv()
                try:
                    pipe.send(getattr(engine, method)(*arguments))
                except Exception:
                    pipe.send(RuntimeError(traceback.format_exc()))


class Remote:
    """An engine in a process of its own, since the plugin is loaded once. Its first message is its start-up time."""

    def __init__(self, flags: Sequence[str], **variables: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, [*FLAGS.split(), *flags], variables))
        self.process.start()
        theirs.close()

    def __call__(self, *request: Any) -> Any:
        self.pipe.send(request)
        if isinstance(reply := self.pipe.recv(), Exception):
            raise reply
        return reply


def _standard_error(values: Sequence[float]) -> float:
    return statistics.stdev(values) / len(values) ** 0.5


def disagreement(first: Sequence[Steps], second: Sequence[Steps]) -> str:
    """Compare each sequence's steps, up to and including the first that chooses another token."""
    gaps: list[list[float]] = []
    for ours, theirs in zip(first, second, strict=True):
        gaps.append([])
        for (token, values), (other_token, other_values) in zip(ours, theirs, strict=True):
            gaps[-1].append(statistics.fmean(abs(a - b) for a, b in zip(values, other_values, strict=True)))
            if token != other_token:
                break
    means, prefills = list(map(statistics.fmean, gaps)), statistics.fmean(each[0] for each in gaps)
    return (
        f"log-probabilities differ by {statistics.fmean(means):.4f} +- {_standard_error(means):.4f}"
        f" ({prefills:.4f} in first tokens), over {sum(map(len, gaps))} of {sum(map(len, first))} steps"
    )


def race(stock: Remote, ours: Remote, label: str, kind: str, *shape: int) -> None:
    """Print the median of the turns' speedups, which a drift of the clocks does not move, and their standard error."""
    times: dict[Remote, list[float]] = {stock: [], ours: []}
    for turn in range(TURNS[kind]):
        for engine in (ours, stock) if turn % 2 else (stock, ours):
            times[engine].append(engine(f"{kind}_ms", *shape))
    before, after = map(statistics.median, times.values())
    speedups = [a / b for a, b in zip(*times.values(), strict=True)]
    speedup = f"{statistics.median(speedups):.3f} +- {_standard_error(speedups):.3f}"
    print(f"{label:<18}{before:9.3f} ms without, {after:9.3f} with: {speedup}")


def profile(stock: Remote, ours: Remote, label: str, kind: str, *shape: int) -> None:
    """Print each part's time in kernels, and under it the kernels that it adds or removes."""
    (before, launches), (after, our_launches) = (engine(f"{kind}_kernels", *shape) for engine in (stock, ours))
    print(f"{label}: {sum(before.values()):,.0f} us in kernels without, {sum(after.values()):,.0f} with")
    parts = defaultdict(list)
    for name in sorted(before | after, key=lambda name: -before[name] - after[name]):
        matches = (part for part, pattern in PARTS.items() if re.search(pattern, name, re.IGNORECASE))
        parts["unchanged" if launches[name] == our_launches[name] else next(matches)].append(name)
    for part, names in parts.items():
        without, with_us = (sum(side[name] for name in names) for side in (before, after))
        print(f"  {without:10,.1f} {with_us:10,.1f}  {part}" + (f": {without / with_us:.3f}" if with_us else ""))
        for name in names if part != "unchanged" else ():
            print(f"    {before[name]:10,.1f} {after[name]:10,.1f}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("folder")
    parser.add_argument("--parts", default="1", help="the value of FLOORLINE_SGLANG")
    parser.add_argument("--yardstick", metavar="FLAGS", help="for a third engine without us, as a measure of agreement")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 64], help="of the decode steps")
    parser.add_argument("--context", type=int, default=1024, help="the tokens before a decode step")
    parser.add_argument("--prefills", type=int, nargs="*", default=[8000, 8192], help="their lengths")
    options, theirs = parser.parse_known_args()
    most = max(options.batches)
    room = ["--max-running-requests", str(most), "--max-total-tokens", str(most * options.context + 16384)]
    flags = ["--model-path", options.folder, *room, *theirs]
    engines = [Remote(flags, FLOORLINE_SGLANG=parts) for parts in ("0", options.parts)]
    if options.yardstick:
        engines.append(Remote([*flags, *shlex.split(options.yardstick)], FLOORLINE_SGLANG="0"))
    try:
        print("Start-up, side by side:", ", ".join(f"{engine.pipe.recv():.0f} s" for engine in engines))
        stock, ours, *_ = engines
        plain, *others = (engine("log_probabilities", 2) + engine("log_probabilities", 3) for engine in engines)
        for label, other in zip(("With us", "The yardstick"), others, strict=False):
            print(f"{label}: {disagreement(plain, other)}")
        cases = [(f"prefill of {length}", "prefill", [length]) for length in options.prefills]
        cases += [(f"decode, batch {batch}", "decode", [batch, options.context]) for batch in options.batches]
        for label, kind, shape in cases:
            for engine in (stock, ours):  # a first call may compile
                engine(f"{kind}_ms", *shape)
            race(stock, ours, label, kind, *shape)
        print(f"Memory: {stock('memory_mib'):,.0f} MiB without, {ours('memory_mib'):,.0f} with")
        for label, kind, shape in cases:
            profile(stock, ours, label, kind, *shape)
    finally:
        for engine in engines:
            engine.pipe.close()


if __name__ == "__main__":
    main()
