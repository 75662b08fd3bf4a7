"""A hash of the code that decides what a family runs on the GPU, so that a recorded result can be seen to be stale."""

import ast
import functools
import hashlib
import io
import re
import tokenize
from pathlib import Path

_KERNELS = Path(__file__).parent
_HOST_ONLY = {"__init__.py", "cases.py", "op.py", "reference.py", "spec.py"}
_SHARED = re.compile(r"^from floorline\.kernels\.((?:parts|formats)\.\w+|runtime\.gluon) import", re.MULTILINE)


def _code_lines(source: str) -> list[str]:
    """Without comments, docstrings and blank lines. By line, since tokens and trees vary between Python versions."""
    lines = source.splitlines()
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            lines[token.start[0] - 1] = lines[token.start[0] - 1][: token.start[1]]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and node.end_lineno:
            lines[node.lineno - 1 : node.end_lineno] = [""] * (node.end_lineno - node.lineno + 1)
    return [line.rstrip() for line in lines if line.strip()]


@functools.cache
def code_hash(family: str, root: Path = _KERNELS) -> str:
    """Covers the family's kernels, planner and shipped tuning tables, and the shared code that they import."""
    pending = [path for path in (root / family).glob("*.py") if path.name not in _HOST_ONLY]
    texts = {path: path.read_text(encoding="utf-8").splitlines() for path in (root / family).glob("tuned-*.json")}
    while pending:
        if (path := pending.pop()) not in texts:
            source = path.read_text(encoding="utf-8")
            texts[path] = _code_lines(source)
            pending += [root / f"{module.replace('.', '/')}.py" for module in _SHARED.findall(source)]
    ordered = sorted((path.relative_to(root).as_posix(), lines) for path, lines in texts.items())
    return hashlib.sha256(repr(ordered).encode()).hexdigest()[:16]
