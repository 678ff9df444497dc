"""Configuration as flat, dotted keys: from YAML files and the command line to checked settings."""

import os
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from cluster.errors import RunError
from pacfno.errors import suggestion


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


def build[Settings: BaseModel](schema: type[Settings], values: Mapping[str, Any]) -> Settings:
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
        raise RunError(f"{key} cannot be {reprlib.repr(values.get(key))}: {reason}") from None


def to_yaml(settings: BaseModel, without: set[str] | None = None) -> str:
    return yaml.safe_dump(settings.model_dump(mode="json", exclude=without), sort_keys=False, allow_unicode=True)


def from_keywords(options: Mapping[str, Any], *schemas: type[BaseModel]) -> dict[str, Any]:
    """Flat values from a Python call: sections may be dictionaries, paths need not be text, and one item is a list."""
    known = {key: field for schema in schemas for key, field in fields(schema)}

    def plain(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return list(map(plain, value))
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    values = {key: plain(value) for key, value in flatten(options).items()}
    lone = (key for key, value in values.items() if isinstance(value, (str, int, float)) and key in known)
    return values | {key: [values[key]] for key in lone if takes_only_lists(known[key].annotation)}


def takes_list(kind: Any) -> bool:
    return get_origin(kind) is tuple or any(map(takes_list, get_args(kind)))


def takes_only_lists(kind: Any) -> bool:
    def takes_number(kind: Any) -> bool:
        return kind is int or (get_origin(kind) is not tuple and any(map(takes_number, get_args(kind))))

    return takes_list(kind) and not takes_number(kind)
