"""Memory estimates that need no GPU, no weights and no torch."""

from floorline.memory.own_ops import op_workspace
from floorline.memory.result import Fit
from floorline.memory.verdict import fit
from floorline.memory.workspace import Workspace, gqa_workspace

__all__ = ["Fit", "Workspace", "fit", "gqa_workspace", "op_workspace"]
