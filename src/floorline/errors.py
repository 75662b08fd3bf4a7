"""The error that commands report without a traceback."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Something a user gave us is wrong. The message names the cause; a command prints it and exits with 2."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A hint to append to a message about an unknown name, or "" when nothing is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""
