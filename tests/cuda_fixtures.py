"""The fixtures that tests marked `cuda` may use. `python -m benchmarks gpu` loads these in place of conftest.py."""

import pytest

from data_shards import prepare
from tests.making import class_folders


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    colours = class_folders(tmp_path_factory.mktemp("colours"), train=16, val=7)
    return prepare.shard(str(colours), str(tmp_path_factory.mktemp("shards")))
