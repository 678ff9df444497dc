import os
import subprocess
import sys
import uuid
from pathlib import Path

import boto3
import pytest
from hypothesis import settings

from data_shards import prepare, s3
from tests.making import class_folders, patterns
from tests.processes import answers, free_port, wait_until

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """Nothing of the developer's is read or written, and nothing beyond loopback is asked."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")))
        for name in [name for name in os.environ if name.startswith(("AWS_", "PACFNO_CACHE", "RAY_AUTH"))]:
            patch.delenv(name)
        variables = {
            "HOME": home,
            "PACFNO_STORAGE": home / "storage",
            "RAY_ADDRESS": "local",
            "HF_HUB_OFFLINE": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        for name, value in variables.items():
            patch.setenv(name, str(value))
        yield


@pytest.fixture(scope="session")
def s3_server():
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: answers(port), "the S3 server")
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture
def endpoint(monkeypatch):
    """Points this process, and those that it starts, at an S3 server."""

    def use(url):
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        s3.reconnect()

    yield use
    s3.reconnect()


@pytest.fixture
def bucket(s3_server, endpoint):
    endpoint(s3_server)
    name = uuid.uuid4().hex
    boto3.session.Session().client("s3").create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Class folders of three colours: 48 training and 21 validation images."""
    return class_folders(tmp_path_factory.mktemp("colours"), train=16, val=7)


@pytest.fixture(scope="session")
def shards(colours, tmp_path_factory):
    return prepare.shard(str(colours), str(tmp_path_factory.mktemp("shards")))


@pytest.fixture(scope="session")
def waves(tmp_path_factory):
    """As many images as `shards`, in classes that only their shapes tell apart. For tests that a model learns."""
    source = patterns(tmp_path_factory.mktemp("patterns"), train=16, val=7)
    return prepare.shard(str(source), str(tmp_path_factory.mktemp("waves")))


@pytest.fixture(scope="session")
def real_data():
    if "PACFNO_TEST_DATA" not in os.environ:
        pytest.skip("PACFNO_TEST_DATA is not set")
    return Path(os.environ["PACFNO_TEST_DATA"])


@pytest.fixture(scope="session")
def published_resnet18():
    from huggingface_hub import try_to_load_from_cache

    if not try_to_load_from_cache("timm/resnet18.tv_in1k", "model.safetensors"):
        pytest.skip("resnet18.tv_in1k is not in the hub's cache")
    return "resnet18.tv_in1k"
