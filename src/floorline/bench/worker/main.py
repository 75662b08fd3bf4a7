"""The entry point of a worker and of a solution process. They contain hangs and crashes, and are no security sandbox.

Both read pickled (function name, arguments) requests from standard input and answer on standard output with
(kind, value): any number of "stage" and "warning", then one of "done", "bad input", "uncapturable" or "failed".
"""

import faulthandler
import functools
import os
import pickle
import queue
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import floorline
from floorline.bench.messages import Job, Limits, failure
from floorline.bench.process import watchdog
from floorline.errors import InputError

if TYPE_CHECKING:
    from floorline.measure.session import DeviceSession


def _listen(requests: BinaryIO, pending: "queue.Queue[Any]") -> None:
    try:
        while True:
            pending.put(pickle.load(requests))
    except EOFError:  # the parent has gone
        pass
    except Exception:
        traceback.print_exc()
    os._exit(1)


def _handlers(kind: str, session: "DeviceSession", limits: Limits, send: Callable[[str, Any], None]) -> dict[str, Any]:
    if kind == "solution":
        from floorline.bench.solution.server import SolutionServer

        return {"perform": SolutionServer(session).perform}

    from floorline.bench.solution.client import SolutionProcess
    from floorline.bench.worker.evaluate import evaluate
    from floorline.bench.worker.host_time import host_times
    from floorline.bench.worker.rehearse import rehearse

    announce = functools.partial(send, "stage")
    process = SolutionProcess(limits, announce, functools.partial(send, "warning"))

    def run(function: Callable[..., Any], job: Job) -> Any:
        answer = function(job, session, announce, process)
        session.release_memory()  # other workers use this device too
        return answer

    def rehearse_and_release(job: Job) -> dict[str, float]:
        seconds = rehearse(job, session, announce)
        session.release_memory(kept_bytes=0)
        return seconds

    return {
        "start_solution": process.start,
        "parameters": process.parameters,
        "rehearse": rehearse_and_release,
        "release_memory": lambda: session.release_memory(kept_bytes=0),
        "start_timer": lambda: session.timer.method,
        "evaluate": functools.partial(run, evaluate),
        "host_times": functools.partial(run, host_times),
    }


def main() -> None:
    kind, parent, memory_bytes, timeout_s = sys.argv[1:]
    del sys.argv[1:]  # a solution may parse them
    watchdog.fork_watched(int(parent), int(memory_bytes))

    # Keep the two pipes for ourselves: a solution that prints or reads must not touch them.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()

    import torch

    from floorline.bench.check.machine import describe_machine, open_session
    from floorline.measure.session import Uncapturable

    session = open_session()  # before anything imports Triton

    def send(kind: str, value: Any) -> None:
        pickle.dump((kind, value), replies, protocol=5)
        replies.flush()

    def show_warning(message: Any, category: type[Warning], filename: str, *rest: Any, **more: Any) -> None:
        if Path(filename).is_relative_to(Path(floorline.__file__).parent):
            send("warning", str(message))
        else:
            print(f"{filename}: {category.__name__}: {message}", file=sys.stderr)

    warnings.showwarning = show_warning
    limits = Limits(float(timeout_s), int(memory_bytes))
    handlers = _handlers(kind, session, limits, send)
    handlers["machine"] = lambda: describe_machine(session, limits.memory_bytes)
    pending: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_listen, args=(requests, pending), daemon=True).start()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False  # or fp32 convolutions, a reference's among them, would not be fp32
    while True:
        name, arguments = pending.get()
        try:
            send("done", handlers[name](*arguments))
        except InputError as error:
            send("bad input", str(error))
        except BaseException as error:
            send("uncapturable" if isinstance(error, Uncapturable) else "failed", failure(error))
