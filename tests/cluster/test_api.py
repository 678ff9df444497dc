"""pacfno.train, evaluate and predict."""

import copy
import io
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import pacfno
from tests.making import COLOURS, TINY, picture, tiny_run
from tests.processes import run as run_command

OPTIONS = TINY | {"stage1.epochs": 5, "workers": 1}


@pytest.fixture(scope="module")
def run(shards, tmp_path_factory):
    return pacfno.train("demo", data=Path(shards.location), out=tmp_path_factory.mktemp("run"), **OPTIONS)


def test_importing_is_light_and_one_worker_needs_no_ray(shards, tmp_path):
    code = (
        "import sys, pacfno; assert not {'numpy', 'pydantic', 'torch'} & set(sys.modules);"
        "pacfno.train, pacfno.evaluate, pacfno.predict, pacfno.sweep; assert 'torch' not in sys.modules;"
        f"sys.modules['ray'] = None; data = {shards.location!r};"
        f"pacfno.evaluate(pacfno.train('demo', data=data, out={str(tmp_path)!r}, **{TINY | {'workers': 1}}), data=data)"
    )
    assert run_command(sys.executable, "-c", code) == ""


def test_training_gives_the_loops_result_and_leaves_the_caller_alone(run, shards, tmp_path, capfd):
    state, sections = torch.get_rng_state(), {"model": {"size": 32}, "stage1": {"epochs": 5}, "stage2": {"epochs": 2}}
    flat = {key: value for key, value in OPTIONS.items() if "." not in key}
    with ThreadPoolExecutor(1) as pool:  # off the main thread, and without gradients, as some hosts call it
        train = torch.no_grad()(pacfno.train)
        again = pool.submit(train, "demo", data=shards.location, out=tmp_path / "a", **sections, **flat).result()
    assert capfd.readouterr() == ("", "") and torch.equal(state, torch.get_rng_state())
    direct = tiny_run(shards, tmp_path / "b", **OPTIONS).folder.location
    torch.testing.assert_close(pacfno.load(again).state_dict(), pacfno.load(direct).state_dict(), atol=0, rtol=0)
    assert again.rows == run.rows and Path(again.report).exists()
    pacfno.train("demo", data=shards.location, out=again, verbose=True, **OPTIONS)
    assert "nothing to train" in capfd.readouterr().out


def test_a_mistake_is_an_exception_that_names_its_key():
    with pytest.raises(pacfno.RunError, match=r"unknown key model\.brnches .did you mean model\.branches"):
        pacfno.train(model={"brnches": 2})
    with pytest.raises(pacfno.RunError, match="a Linear is no pacfno model"):
        pacfno.evaluate(torch.nn.Linear(1, 1))


def test_evaluate_and_predict_leave_a_model_as_they_found_it(run, shards, colours):
    model = pacfno.load(run).bfloat16().train()
    before = copy.deepcopy(model.state_dict())
    rows = pacfno.evaluate([model, run], data=shards.location, resolutions=32, attacks="fgsm").rows
    assert [(row["model"], row["metrics"]["top1"]) for row in rows if row["resolution"] == 32][:2] == [
        ("model1", 100),
        (Path(run).name, 100),
    ]
    assert pacfno.predict(model, colours / "val/red/0.jpg")[0]["predictions"][0]["class"] == "red"
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model.training and all(parameter.requires_grad for parameter in model.parameters())


def test_predict_gives_the_same_for_a_file_an_image_an_array_and_a_tensor(run, tmp_path):
    (file := tmp_path / "a.png").write_bytes(picture(COLOURS["green"], size=(70, 50), format="PNG"))
    array = np.array(image := Image.open(file))
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    (expected,) = pacfno.predict(run, file, top=2)
    assert expected["predictions"][0]["class"] == "green" and len(expected["predictions"]) == 2
    for given in (image, array, array / 255, tensor, tensor / 255, tensor[None], iter([image])):
        assert pacfno.predict(run, given, top=2) == [expected | {"image": 0}]


def test_an_image_in_memory_is_turned_upright_and_a_doubtful_array_is_not_guessed(run):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.open(io.BytesIO(picture(size=(24, 24), format="PNG"))).save(file, "PNG", exif=exif)
    upright = np.rot90(np.array(Image.open(file)), -1)
    given = [Image.open(file), upright, upright.astype(float), upright.transpose(2, 0, 1)]
    turned, expected, floats, planar = pacfno.predict(run, given)
    assert turned["predictions"] == expected["predictions"]
    assert "floats in [0, 1]" in floats["error"] and "(height, width, 3)" in planar["error"]
