"""Starting, watching and replacing the worker process."""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, Self

import floorline
from floorline.bench.job import Stage, Uncapturable, Verdict
from floorline.errors import InputError

START_LIMIT_S = 300  # importing torch from a cold disk is not the kernel's time
LOG_TAIL_BYTES = 4000


class WorkerLost(Exception):
    """The worker hung, crashed or could not go on. It is gone, and the next request starts another."""

    def __init__(self, stage: Stage, verdict: Verdict) -> None:
        super().__init__(verdict.log)
        self.stage, self.verdict = stage, verdict


def _relay(replies: IO[bytes], inbox: "queue.Queue[Any]") -> None:
    with replies, contextlib.suppress(Exception):
        while True:
            inbox.put(pickle.load(replies))
    inbox.put(("died", None))


class Worker:
    def __init__(self, timeout_s: float, on_stage: Callable[[Stage], None], warn: Callable[[str], None]) -> None:
        self._timeout_s, self._on_stage, self._warn = timeout_s, on_stage, warn
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def start(self) -> None:
        """Returns at once; the worker loads in the background."""
        if self._process:
            return
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `stop`)
        self._inbox: queue.Queue[Any] = queue.Queue()
        self._ready = False
        # -P and the appended path: this very floorline, and no file of the working folder in place of a library.
        program = "import sys; sys.path.append(sys.argv[1]); from floorline.bench.worker import main; main()"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", program, str(Path(floorline.__file__).parents[1])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,
        )
        threading.Thread(target=_relay, args=(self._process.stdout, self._inbox), daemon=True).start()

    def stop(self) -> tuple[int, str]:
        """The exit status, and the end of what it printed."""
        if self._process is None:
            return 0, ""
        process, self._process = self._process, None
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(OSError):
            assert process.stdin
            process.stdin.close()
        status = process.wait()
        with self._log as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
            return status, log.read().decode(errors="replace").split("\nExtension modules:")[0].strip()

    def ask(self, name: str, *arguments: Any) -> Any:
        self.start()
        if not self._ready:
            self.machine = self._exchange("machine", (), Stage("starting"), START_LIMIT_S)
            self._ready = True
        return (
            self.machine if name == "machine" else self._exchange(name, arguments, Stage("preparing"), self._timeout_s)
        )

    def _exchange(self, name: str, arguments: tuple[Any, ...], stage: Stage, limit_s: float) -> Any:
        assert self._process and self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # then its death is in the inbox
            pickle.dump((name, arguments), self._process.stdin)
            self._process.stdin.flush()
        while True:
            try:
                kind, value = self._inbox.get(timeout=limit_s)
            except queue.Empty:
                message = f"no answer within {limit_s:g} s while {stage.doing}; --timeout allows longer"
                raise WorkerLost(stage, Verdict("TIMEOUT", f"{message}\n{self.stop()[1]}".strip())) from None
            match kind:
                case "stage":
                    self._on_stage(stage := value)
                case "warning":
                    self._warn(value)
                case "done":
                    return value
                case "refused":
                    raise InputError(value)
                case "uncapturable":
                    self.stop()
                    raise Uncapturable
                case "failed":
                    self.stop()
                    raise WorkerLost(stage, value)
                case _:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        self._process.wait(5)
                    status, log = self.stop()
                    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with {status}"
                    raise WorkerLost(
                        stage, Verdict("RUNTIME_ERROR", f"the worker {how} while {stage.doing}\n{log}".strip())
                    )
