"""The process that runs kernels, so that a hang or a crash costs one row. It is no security sandbox.

It reads pickled (function name, arguments) requests from standard input and answers on standard output: any number of
stages and warnings, then one of "done", "refused", "uncapturable" or "failed", each with a value.
"""

import faulthandler
import os
import pickle
import queue
import signal
import sys
import threading
import warnings
from pathlib import Path
from typing import Any, BinaryIO


def _listen(requests: BinaryIO, pending: "queue.Queue[Any]") -> None:
    """When the parent goes, for whatever reason, take this process and all that it started along."""
    try:
        while True:
            pending.put(pickle.load(requests))
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    # Keep the two pipes for ourselves: a solution that prints or reads must not touch them.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable()

    import torch

    from floorline.bench.station import Station

    station = Station()

    from floorline.bench import entrants, trial
    from floorline.bench.job import Uncapturable
    from floorline.errors import InputError

    def send(*message: Any) -> None:
        pickle.dump(message, replies)
        replies.flush()

    def announce(stage: Any) -> None:
        send("stage", stage)

    def show_warning(message: Any, category: type[Warning], filename: str, *rest: Any, **more: Any) -> None:
        if Path(filename).is_relative_to(Path(__file__).parents[1]):
            send("warning", str(message))
        else:
            print(f"{filename}: {category.__name__}: {message}", file=sys.stderr)

    warnings.showwarning = show_warning
    handlers: dict[str, Any] = {
        "machine": station.machine,
        "unfit_definitions": entrants.unfit_definitions,
        "run": lambda job: trial.Trial(job, station, announce).run(),
        "host_costs": lambda job: trial.Trial(job, station, announce).host_costs(),
    }
    pending: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_listen, args=(requests, pending), daemon=True).start()
    torch.set_grad_enabled(False)
    while True:
        name, arguments = pending.get()
        try:
            send("done", handlers[name](*arguments))
        except InputError as error:
            send("refused", str(error))
        except Uncapturable:
            send("uncapturable", None)
        except (Exception, SystemExit) as error:
            send("failed", trial.failure(error))


if __name__ == "__main__":
    main()
