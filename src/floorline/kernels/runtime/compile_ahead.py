"""Filling Triton's caches from several threads, for a first call that has a self-test to pay for as well.

MLIR's passes, LLVM and ptxas release the GIL, so only Triton's front end takes turns. Nothing here loads a kernel, and
nothing here is needed: what fails is left out of the caches, and fails again, with its error, where it is compiled.
"""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait

import torch

from floorline.kernels.runtime import compat
from floorline.kernels.runtime.launch import COMPILE_LOCK, Launch

THREADS = 8
CACHED_SECONDS = 0.5  # a kernel that takes longer was in no cache


def _compile(launch: Launch, gpu: torch.device) -> None:
    with torch.cuda.device(gpu):  # Triton compiles for the thread's current GPU, and keeps kernels by it
        launch.compile_unlocked()


# CPython keeps frames in chunks of 16 KiB, and maps and unmaps one whenever a call crosses their border. Triton's
# recursive front end does that over 10,000 times for a large kernel. A large frame gets a chunk with as much to spare.
_compile.__code__ = _compile.__code__.replace(co_stacksize=2**16)


def compile_ahead(describe: Callable[[], Sequence[Launch]], gpu: torch.device, meanwhile: Callable[[], None]) -> None:
    """Compile the launches that `describe` gives for `gpu`, which is current. If that takes long, call `meanwhile`.

    Both functions run in the calling thread, and no other thread outlives this call.
    """
    with (
        contextlib.suppress(Exception),
        COMPILE_LOCK,
        compat.without_torchs_ptxas(),
        ThreadPoolExecutor(THREADS) as pool,
    ):
        driver = pool.submit(compat.start_driver)
        compat.hash_triton()
        launches = describe()
        driver.result()
        # Keys are made here, in order: a kernel's hash depends on whether another has hashed their helpers before.
        distinct = {compat.compile_key(each.kernel, each.arguments, each.options): each for each in launches}
        if wait([pool.submit(_compile, each, gpu) for each in distinct.values()], CACHED_SECONDS).not_done:
            meanwhile()
