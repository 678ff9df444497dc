import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from pydantic import ValidationError

import pacfno
from pacfno import PACFNO, ModelError
from pacfno.config import ModelConfig
from pacfno.model import Classifier
from pacfno.saving import DamagedFile, deserialise, serialise, to_bytes
from tests.making import put

TENSORS = {
    "weight": torch.arange(24.0).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last),
    "half": torch.ones(3, dtype=torch.bfloat16),
    "step": torch.tensor(7),
    "none": torch.zeros(0, 2),
}


def tiny(**changes):
    return Classifier(ModelConfig(**{"backbone": "test_resnet", "size": 32} | changes), "ab").eval()


def test_tensors_and_metadata_come_back_and_outlive_the_file(tmp_path):
    file = put(tmp_path / "f", serialise(TENSORS, {"step": "7", "ü": ""}))
    tensors, metadata = deserialise(file)
    file.write_bytes(b"")
    torch.testing.assert_close(tensors, TENSORS, rtol=0, atol=0)
    assert metadata == {"step": "7", "ü": ""}


def test_no_flipped_bit_changes_what_is_read(tmp_path):
    content = serialise(TENSORS, {"step": "7"})
    for position in range(len(content)):
        damaged = bytearray(content)
        damaged[position] ^= 1
        try:
            tensors, metadata = deserialise(put(tmp_path / "f", damaged))
        except DamagedFile:
            continue
        assert metadata["step"] == "7"  # the checksum's own key was hit
        torch.testing.assert_close(tensors, TENSORS, rtol=0, atol=0)


def test_a_half_zeroed_model_is_refused(tmp_path):
    content = to_bytes(tiny())
    with pytest.raises(ModelError, match=r"is damaged.*checksum"):
        pacfno.load(put(tmp_path / "m", content[: len(content) // 2].ljust(len(content), b"\0")))


@pytest.mark.parametrize("backbone", ["test_resnet", "torchvision/regnet_x_400mf"])
def test_a_model_without_a_checksum_opens(tmp_path, backbone):
    model, x = tiny(backbone=backbone), torch.rand(1, 3, 8, 8)
    content = safetensors.torch.save(*deserialise(put(tmp_path / "m", to_bytes(model))))
    assert b"crc32" not in content
    assert torch.equal(pacfno.load(put(tmp_path / "m", content))(x), model(x))


@pytest.mark.parametrize("task", [None, "classification"])
def test_a_newer_key_is_stored_only_when_set(tmp_path, task):
    _, metadata = deserialise(put(tmp_path / "m", to_bytes(tiny(task=task))))
    assert ("task" in json.loads(metadata["config"])) == bool(task)
    assert pacfno.load(tmp_path / "m").config.task == task


@pytest.mark.parametrize("key", ["size", "stages", "branches"])
def test_a_huge_option_is_refused(key):
    with pytest.raises(ValidationError, match="less than or equal"):
        ModelConfig(**{key: 2_000_000_000})
    with pytest.raises(ModelError, match="over the limit"):
        PACFNO(**{key: 100_000})


LOAD_UNDER_A_CAP = """
import resource, sys, psutil
from pacfno import ModelError, load
resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + 2**29] * 2)
for file in sys.argv[1:]:
    try:
        load(file)
    except ModelError as error:
        print(error)
"""


def test_absurd_metadata_is_refused_in_one_line_under_a_cap_on_memory(tmp_path):
    many = json.dumps([str(number) for number in range(300_000)])
    cases = [
        ({"format_version": "two"}, "invalid metadata"),
        ({"format_version": "9" * 5000}, "upgrade"),
        ({"config": "[" * 100_000}, "invalid metadata"),
        ({"config": '{"a\\nb": 1}'}, "invalid metadata"),
        ({"config": '{"size": 2000000000}'}, "config.size"),
        ({"config": '{"size": 2048, "stages": 64, "branches": 64}'}, "over the limit"),
        ({"config": '{"size": 2048, "stages": 7, "branches": 1}'}, "does not hold the model"),
        ({"config": '{"backbone": "vit_gigantic_patch14_224"}'}, "does not hold the model"),
        ({"config": '{"backbone": "torchvision/regnet_y_128gf"}', "classes": many}, "does not hold the model"),
        ({"config": '{"backbone": "torchvision/vit_b_16", "size": 33}'}, "cannot be built"),
        ({"config": json.dumps({"backbone": "x" * 1_000_000})}, "invalid metadata"),
        ({"classes": "2000000000"}, "invalid metadata"),
        ({"classes": "[]"}, "invalid metadata"),
        ({"classes": json.dumps([""] * 2_000_000)}, "invalid metadata"),
    ]
    usual = {"format": "pacfno-model", "format_version": "2", "config": "{}", "classes": '["a"]'}
    files = [put(tmp_path / str(n), serialise({}, usual | changes)) for n, (changes, _) in enumerate(cases)]
    lines = subprocess.check_output([sys.executable, "-c", LOAD_UNDER_A_CAP, *files], text=True).splitlines()
    for line, (_, words) in zip(lines, cases, strict=True):
        assert words in line and len(line) < 500
