"""Users' own backbones, fronts, losses and transforms, each named as `module:name`.

A configuration that the caller gives may import them. A model file may not, unless the caller trusts it.
"""

import importlib
import inspect
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from pacfno.errors import ModelError

PATTERN = r"\w+(\.\w+)*:\w+(\.\w+)*"

_imported: dict[str, Any] = {}  # the parts that this process was asked for


def is_part(name: str) -> bool:
    return re.fullmatch(PATTERN, name) is not None


def import_part(name: str) -> Any:
    """The module may be installed, on PYTHONPATH, or in the working folder."""
    module = name.partition(":")[0]
    if (here := str(Path.cwd())) not in sys.path:  # a console script's path lacks it
        sys.path.append(here)
    importlib.invalidate_caches()
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModelError(
            f"cannot import {name}: there is no module {error.name}; install it, or put it in the working folder "
            "(a job's --working-dir)"
        ) from None
    try:
        part = resolve_name(name)
    except AttributeError as error:
        raise ModelError(f"cannot import {name}: {error}") from None
    if not callable(part):
        raise ModelError(f"{name} is a {type(part).__name__}; name a function or a class")
    _imported[name] = part
    return part


def build_module(name: str, *arguments: Any, **options: Any) -> Any:
    """The backbone or the front that a part makes."""
    from torch import nn  # which checking a configuration does without

    factory = import_part(name)
    if isinstance(factory, nn.Module):
        raise ModelError(f"{name} is a module already; name a function or a class that makes one")
    try:
        inspect.signature(factory).bind(*arguments, **options)
    except TypeError as error:
        given = " and ".join(options) or "the size"
        raise ModelError(f"{name} cannot be called with {given} alone ({error}); change its arguments") from None
    if not isinstance(module := factory(*arguments, **options), nn.Module):
        raise ModelError(f"{name} gave a {type(module).__name__}; it should give a torch.nn.Module")
    return module


def callable_part(name: str) -> Any:
    """A loss or a transform. A class is instantiated, without arguments."""
    part = import_part(name)
    try:
        return part() if isinstance(part, type) else part
    except TypeError as error:
        raise ModelError(f"cannot make {name} without arguments ({error}); name an instance of it") from None


@dataclass(frozen=True)
class NamedPart:
    """Calls a part. Only the name is pickled, so loader processes can be given any part, even a lambda."""

    name: str

    def __call__(self, *arguments: Any) -> Any:
        return _made(self.name)(*arguments)


_made = cache(callable_part)


def check_trusted(file: Path, names: Iterable[str]) -> None:
    """Refuse a file that names a part which the caller has not."""
    if unknown := [name for name in names if name not in _imported]:
        raise ModelError(
            f"{file} is built from {' and '.join(unknown)}, and opening it would run that code; "
            "if you trust the file, give --trust_code (trust_code=True in Python)"
        )


def import_roots() -> list[str]:
    """The folders from which parts were imported, for other processes' PYTHONPATH."""
    packages = (sys.modules.get(re.split("[.:]", name)[0]) for name in _imported)
    places = (getattr(own, "__path__", None) or [getattr(own, "__file__", None)] for own in packages)
    return sorted({str(Path(place).parent) for own in places for place in own if place})
