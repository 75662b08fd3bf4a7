"""What a launch plan may know about the device that it runs on."""

from dataclasses import dataclass

from floorline.hardware.datasheet import find_gpu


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


H100 = Device("NVIDIA H100 80GB HBM3", (9, 0), 132, 50 * 2**20, 227 * 1024)
A100 = Device("NVIDIA A100-SXM4-80GB", (8, 0), 108, 40 * 2**20, 163 * 1024)
# Triton's interpreter runs one program at a time in NumPy, so plans give it few, large programs.
INTERPRETER = Device("CPU", (0, 0), 1, 0, 2**30)
