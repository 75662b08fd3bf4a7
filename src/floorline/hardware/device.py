"""What a launch plan may know about the device that it runs on."""

from dataclasses import dataclass

from floorline.hardware.datasheet import Gpu, find_gpu, require_gpu


@dataclass(frozen=True)
class Device:
    name: str
    sm: tuple[int, int]  # (0, 0) for a CPU
    multiprocessors: int
    l2_bytes: int
    shared_bytes: int  # the most shared memory that one program may use

    @property
    def is_gpu(self) -> bool:
        return self.sm != (0, 0)

    @property
    def short_name(self) -> str:
        gpu = find_gpu(self.name)
        return gpu.name if gpu else self.name


_SHARED_KIB = {(7, 5): 64, (8, 0): 163, (8, 9): 99, (9, 0): 227, (10, 0): 227}


def from_datasheet(gpu: Gpu) -> Device:
    return Device(gpu.name, gpu.sm, gpu.multiprocessors, gpu.l2_bytes, 1024 * _SHARED_KIB[gpu.sm])


H100 = from_datasheet(require_gpu("H100"))
A100 = from_datasheet(require_gpu("A100"))
# Triton's interpreter runs one program at a time in NumPy, so plans give it few, large programs.
INTERPRETER = Device("CPU", (0, 0), 1, 0, 2**30)
