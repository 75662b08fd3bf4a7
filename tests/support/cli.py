"""Running the command as a user does."""

import os
import subprocess
import sys


def floorline(*arguments, env=None, cwd=None, timeout=600):
    done = subprocess.run(
        [sys.executable, "-m", "floorline", *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env={**os.environ, **(env or {})},
        timeout=timeout,
    )
    assert done.returncode != 2 or "Traceback" not in done.stderr, done.stderr
    return done
