"""How many warps a program of `gemv_mma_kernel` gets. Planners ask, so this loads without torch."""

from floorline.hardware.device import Device


def gemv_warps(programs: int, device: Device) -> int:
    """Return 8, unless that leaves SMs idle or makes a second, partial wave. An SM holds 16 warps."""
    if programs <= device.multiprocessors // 2:
        return 16
    return 4 if 2 * device.multiprocessors < programs <= 4 * device.multiprocessors else 8
