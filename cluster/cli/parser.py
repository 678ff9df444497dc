"""A command's options, made from the fields of its configuration."""

import argparse
import textwrap
from collections.abc import Iterable
from typing import Any, NoReturn, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from cluster.config.keys import fields
from cluster.errors import RunError
from pacfno.errors import suggestion

MODEL_HELP = "a run folder or model.safetensors, local or s3://, or a backbone's name for its Resize baseline"


class _WholeNames(argparse.HelpFormatter):
    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False)


class Parser(argparse.ArgumentParser):
    """A command's options: those added as usual, and `--KEY VALUE` for every key of `schemas`."""

    def __init__(self, command: str, description: str | None, *schemas: type[BaseModel]) -> None:
        super().__init__(
            prog=f"pacfno {command}", description=description, allow_abbrev=False, formatter_class=_WholeNames
        )
        self.keys = {key: field for schema in schemas for key, field in fields(schema)}

    def error(self, message: str) -> NoReturn:
        raise RunError(f"{message}; see `{self.prog} --help`")

    def parse(self, argv: list[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
        """The usual options, and the values of the keys that were given."""
        named = [action.metavar or action.dest for action in self._actions if not action.option_strings]
        self.usage = " ".join([self.prog, *map(str, named), "[options]"])
        flags = {f"--{key}" for key, field in self.keys.items() if field.annotation is bool}
        groups: dict[str, Any] = {"": self}
        for key, field in self.keys.items():
            section = key.rpartition(".")[0]
            if section not in groups:
                groups[section] = self.add_argument_group(section)
            nargs = "+" if _takes_list(field.annotation) else None
            groups[section].add_argument(
                f"--{key}",
                metavar="[true|false]" if f"--{key}" in flags else "X",
                help=(field.description or "").replace("%", "%%"),
                default=argparse.SUPPRESS,
                nargs=nargs,
            )
        for word in argv:
            flag = word.partition("=")[0]
            if flag.startswith("--") and flag != "--" and flag not in self._option_string_actions:
                near = _nearest(flag[2:], self.keys) or suggestion(flag, self._option_string_actions)
                self.error(f"unknown option {flag}{near}")
        # Left alone, a flag would take the next word for its value even if that is a file's name.
        following = [word.lower() for word in (*argv[1:], "")]
        argv = [
            f"{w}=true" if w in flags and f not in ("true", "false") else w
            for w, f in zip(argv, following, strict=False)
        ]
        options, spare = self.parse_known_intermixed_args(argv)
        if spare:
            hint = f" (did you mean --data {spare[0]}?)" if "data" in self.keys and not named else ""
            self.error(f"{spare[0]} belongs to no option{hint}")
        return options, {key: _value(text, self.keys[key]) for key, text in vars(options).items() if key in self.keys}


def _nearest(name: str, keys: Iterable[str]) -> str:
    """Newcomers leave out a key's section."""
    whole = [f"--{key}" for key in keys if key.endswith(f".{name}")]
    return f" (did you mean {' or '.join(whole)}?)" if whole else ""


def _value(words: str | list[str], field: FieldInfo) -> Any:
    """Only lists and null are read here. pydantic converts the rest, so a folder called 2024 stays a name."""
    text = words if isinstance(words, str) else ",".join(words)
    if text == "null":
        return None
    if _takes_list(field.annotation) and ("," in text or "[" in text or not _takes_number(field.annotation)):
        return [item for part in text.strip("[] ").split(",") if (item := part.strip(" '\""))]
    return text


def _takes_list(kind: Any) -> bool:
    return get_origin(kind) is tuple or any(map(_takes_list, get_args(kind)))


def _takes_number(kind: Any) -> bool:
    return kind is int or (get_origin(kind) is not tuple and any(map(_takes_number, get_args(kind))))
