"""Configuration as flat, dotted keys: from YAML files and the command line to checked settings."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from cluster.errors import RunError
from data_shards import storage
from pacfno.errors import suggestion

Settings = TypeVar("Settings", bound=BaseModel)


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
