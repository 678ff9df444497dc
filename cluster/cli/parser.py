"""A command's options, made from the fields of its configuration."""

import argparse
import json
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from cluster.config.keys import fields, takes_list, takes_only_lists
from cluster.errors import RunError
from pacfno.errors import suggestion

MODEL_HELP = (
    "a run folder, model.safetensors or another program's weights FILE[,backbone=NAME][,classes=FILE], local or s3://; "
    "hf-hub:OWNER/NAME; or a backbone's name for its Resize baseline"
)


PLACEHOLDERS = {"out": "DIR", "draw": "DIR", "imagenet_c": "DIR", "space": "FILE", "sheet": "FILE", "sr": "FILE"}
PLACEHOLDERS |= {"backbone": "NAME", "pretrained": "WEIGHTS", "attack_source": "MODEL", "denoise_wavelet": "WAVELET"}
PLACEHOLDERS |= {"csv": "FILE", "teacher": "MODEL", "unlabelled": "DIR"}


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False)  # so that names stay whole


class Parser(argparse.ArgumentParser):
    """A command's options: those added as usual, and `--KEY VALUE` for every key of `schemas`.

    `--help` shows the `example` and the `common` keys first. `shown` replaces the schemas' defaults there.
    """

    def __init__(
        self,
        command: str,
        description: str | None,
        *schemas: type[BaseModel],
        example: str = "",
        common: Sequence[str] = (),
        shown: Mapping[str, Any] = {},
    ) -> None:
        text = textwrap.fill(description or "", 79) + f"\n\nexample:\n  pacfno {command} {example}" * bool(example)
        super().__init__(prog=f"pacfno {command}", description=text, allow_abbrev=False, formatter_class=_Formatter)
        self.keys = {key: field for schema in schemas for key, field in fields(schema)}
        self.common, self.shown = common, shown

    def error(self, message: str) -> NoReturn:
        raise RunError(f"{message}; see `{self.prog} --help`")

    def _add_keys(self) -> None:
        groups: dict[str, Any] = {"": self}
        for key in dict.fromkeys([*self.common, *self.keys]):
            field, section = self.keys[key], key.rpartition(".")[0] or "more options" * bool(self.common)
            section = "" if key in self.common else section
            if section not in groups:
                groups[section] = self.add_argument_group(section)
            groups[section].add_argument(
                f"--{key}",
                metavar=_placeholder(key.rpartition(".")[2], field.annotation),
                help=_help(field.description or "", self.shown.get(key, field.default)).replace("%", "%%"),
                default=argparse.SUPPRESS,
                nargs="+" if takes_list(field.annotation) else None,
            )

    def parse(self, argv: list[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
        """The usual options, and the values of the keys that were given."""
        named = [action.metavar or action.dest for action in self._actions if not action.option_strings]
        self.usage = " ".join([self.prog, *map(str, named), "[options]"])
        flags = {f"--{key}" for key, field in self.keys.items() if field.annotation is bool}
        self._add_keys()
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
    if takes_only_lists(field.annotation) or (takes_list(field.annotation) and ("," in text or "[" in text)):
        return [item for part in text.strip("[] ").split(",") if (item := part.strip(" '\""))]
    return text


def _help(description: str, default: Any) -> str:
    """A default of null is either "off", or depends on other things, which the description then tells."""
    if default is None and "default" in description:
        return description
    shown = " ".join(map(str, default)) or "none" if isinstance(default, (tuple, list)) else default
    return f"{description} (default: {json.dumps(shown) if shown is None or isinstance(shown, bool) else shown})"


def _placeholder(name: str, kind: Any) -> str:
    while get_args(kind) and get_origin(kind) is not Literal:  # the first type of a union or a list
        kind = get_args(kind)[0]
    if get_origin(kind) is Literal:
        return "{" + ",".join(map(str, get_args(kind))) + "}"
    by_type = {int: "N", float: "FLOAT", bool: "[true|false]"}
    return PLACEHOLDERS.get(name) or by_type.get(kind) or name.upper().removesuffix("S")
