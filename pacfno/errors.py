"""The error for a user's mistake about a model."""

from collections.abc import Iterable
from difflib import get_close_matches


class ModelError(ValueError):
    """A model cannot be built, converted or loaded as asked. The message names the cause and the cure."""


class DamagedFile(ModelError):
    """A safetensors file is cut short, is not one, or does not match its checksum."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A parenthesis with the known names nearest to a misspelt one, or nothing."""
    near = get_close_matches(name, list(known), n=3)
    return f" (did you mean {' or '.join(near)}?)" if near else ""
