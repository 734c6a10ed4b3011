"""Short errors and warnings for the user."""

import sys
from collections.abc import Sequence


class InputError(Exception):
    """A mistake that the user can fix. The message names the file or flag, and the remedy."""


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def first_few(items: Sequence[object], limit: int = 5) -> str:
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(map(str, items[:limit])) + more
