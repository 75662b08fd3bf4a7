"""Memory estimates that need no GPU, no weights and no torch."""

from floorline.memory.workspace import Workspace, gqa_workspace

__all__ = ["Workspace", "gqa_workspace"]
