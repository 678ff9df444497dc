import os

import pytest

from cluster.distributed.ray import settings


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(settings, "_ours", set())


@pytest.mark.parametrize("seconds", ["60", "600"])
def test_a_users_start_timeout_holds_in_an_elastic_run(seconds):
    os.environ[settings.START_TIMEOUT] = seconds
    settings.preset()
    settings.adjust(elastic=True)
    assert os.environ[settings.START_TIMEOUT] == seconds


def test_only_an_elastic_run_gets_the_short_timeout_and_no_variable_is_added_late():
    settings.preset()
    names = set(os.environ)
    for elastic, seconds in ((True, "3"), (False, "60")):
        settings.adjust(elastic)
        assert os.environ[settings.START_TIMEOUT] == seconds
    assert set(os.environ) == names
