"""Reads the YAML that users write: recipes and search spaces."""

from typing import Any

import yaml

from cluster.errors import RunError
from data_shards import storage

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 64_000, 10, 10_000


class _Loader(yaml.SafeLoader):
    """Counts values as they would be once aliases are expanded, without expanding them."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self.depth = self.count = 0
        self.sizes: dict[int, int] = {}  # by the id of each finished node

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, before = self.peek_event(), self.count
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise _error(f"it is nested over the limit of {MAX_DEPTH} levels", event)
        node = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(event, yaml.AliasEvent) and id(node) not in self.sizes:
            raise _error("a value contains itself", event)
        self.count += self.sizes.get(id(node), 1)
        self.sizes[id(node)] = self.count - before
        if self.count > MAX_VALUES:
            raise _error(f"it expands past the limit of {MAX_VALUES:,} values", event)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # PyYAML lets the later of two equal keys win, which would drop a whole section in silence.
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise _error(f"{key.value} is given twice", key)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _error(problem: str, at: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=at.start_mark)


def read_yaml(location: str) -> dict[Any, Any]:
    content = storage.read(location, 0, MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise RunError(f"{location} is over the limit of {MAX_BYTES // 1000} kB; give a YAML file of keys")
    try:
        tree = yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise RunError(f"line {line} of {location} is not valid YAML: {error.problem}") from None
    except yaml.YAMLError:
        raise RunError(f"{location} is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:  # such as 2024-13-01, which looks like a date
        raise RunError(f"{location} has a value that cannot be read ({error}); put it in quotes") from None
    if not isinstance(tree, dict):
        raise RunError(f"{location} should hold lines of `key: value`")
    return tree
