"""A user's mistake becomes one line and a non-zero exit. A bug keeps its traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from data_shards.errors import DataError
from pacfno.errors import ModelError


class RunError(Exception):
    """A run cannot start or go on as configured. The message names the cause and the cure."""


USER_ERRORS = (RunError, DataError, ModelError)


@contextmanager
def plain_errors(interrupted: str = "Interrupted.") -> Iterator[None]:
    try:
        yield
    except USER_ERRORS as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print(f"\n{interrupted}", file=sys.stderr)
        sys.exit(130)
