"""Configuration as flat, dotted keys: from YAML files and the command line to checked settings."""

import argparse
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn, TypeVar, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from cluster.errors import RunError
from data_shards import storage
from pacfno.errors import suggestion

Settings = TypeVar("Settings", bound=BaseModel)

MODEL_HELP = "a run folder or model.safetensors, local or s3://, or a backbone's name for its Resize baseline"


def fields(schema: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in schema.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def flatten(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat


def values_of(settings: BaseModel) -> dict[str, Any]:
    return flatten(settings.model_dump(mode="json"))


def check_names(schema: type[BaseModel], keys: Mapping[str, Any], where: str = "") -> None:
    known = dict(fields(schema))
    for key in keys:
        if key not in known:
            raise RunError(f"unknown key {key}{where}{suggestion(key, known)}; --help lists the keys")


def build(schema: type[Settings], values: Mapping[str, Any]) -> Settings:
    """Settings from flat values. A mistake is one line that names its key."""
    check_names(schema, values)
    tree: dict[str, Any] = {}
    for key, value in values.items():
        section, _, name = key.rpartition(".")
        (tree.setdefault(section, {}) if section else tree)[name] = value
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        first = error.errors()[0]
        path = ".".join(map(str, first["loc"])) + "."
        key = next((key for key in values if path.startswith(f"{key}.")), path[:-1])
        if first["type"] == "value_error":
            cause = first["ctx"]["error"]  # one about a whole section names its keys itself
            raise RunError(f"{key}: {cause}" if key in values else str(cause)) from None
        reason = first["msg"].replace("Input should", "it should").replace("valid tuple", "list, like [32,64]")
        raise RunError(f"{key} cannot be {values.get(key)!r}: {reason}") from None


def to_yaml(settings: BaseModel, without: set[str] | None = None) -> str:
    return yaml.safe_dump(settings.model_dump(mode="json", exclude=without), sort_keys=False, allow_unicode=True)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # PyYAML lets the later of two equal keys win, which would drop a whole section in silence.
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(location: str) -> dict[Any, Any]:
    try:
        tree = yaml.load(storage.read(location), _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise RunError(f"line {line} of {location} is not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise RunError(f"{location} is not UTF-8 text; save it as UTF-8") from None
    if not isinstance(tree, dict):
        raise RunError(f"{location} should hold lines of `key: value`")
    return tree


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
