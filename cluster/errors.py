"""A user's mistake becomes one line and a non-zero exit. A bug keeps its traceback."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from data_shards.errors import DataError
from pacfno.errors import ModelError


class RunError(Exception):
    """A run cannot start or go on as configured. The message names the cause and the cure."""


class Stopped(Exception):
    """The work ended early because it was asked to, and saved what it could."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, or SIGTERM, which is treated alike."""

    def __init__(self, number: int) -> None:
        self.number = number


USER_ERRORS = (RunError, DataError, ModelError)
LIST_ITEM = "\n  "  # begins each further line of an error that lists files


def printable(text: str) -> str:
    """A file's name may hold escape codes, or bytes that are no text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


@contextmanager
def plain_errors(interrupted: str = "Interrupted.") -> Iterator[None]:
    """Wraps a whole command."""

    def terminate(number: int, frame: object) -> NoReturn:
        raise Interrupted(number)

    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    except USER_ERRORS as error:
        sys.exit("error: " + LIST_ITEM.join(map(printable, str(error).split(LIST_ITEM))))
    except KeyboardInterrupt as interrupt:
        print(f"\n{interrupted}", file=sys.stderr)
        sys.exit(128 + getattr(interrupt, "number", signal.SIGINT))
    finally:
        signal.signal(signal.SIGTERM, previous)
