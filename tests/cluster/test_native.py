"""One rule from a file to the model's input, wherever the model is used."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import pacfno
from cluster.cli import export, predict
from cluster.config import recipes
from cluster.tasks.classification import native_view
from data_shards import prepare
from data_shards.images import Picture
from pacfno import saving
from pacfno.backbones import published_preprocessing
from pacfno.config import ModelConfig
from pacfno.model import Classifier
from tests.making import COLOURS, TINY, picture, put, tiny_plan

SIDES = (6, 9, 14, 20, 20, 31, 32, 35, 50, 200)  # around each case of the rule for 32 px


def read_csv(file):
    return list(csv.DictReader(Path(file).open()))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("sizes")
    for offset, split in enumerate(("train", "val")):
        for name, colour in COLOURS.items():
            for number, side in enumerate(SIDES):
                kind = "PNG" if number % 3 == 1 else "JPEG"
                content = picture(colour, 100 * offset + number, (side + number % 4, side), kind)
                put(root / split / name / f"{number}.{kind.lower()}", content)
    return root


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    keys = TINY | {"workers": 1, "precision": "bf16", "native_sizes": True}
    return pacfno.train("demo", data=data, out=tmp_path_factory.mktemp("run"), **keys)


def test_validation_evaluation_and_prediction_give_each_file_the_same_answer(run, data, tmp_path, capsys):
    predict.main([run.folder, str(data / "val"), "--csv", str(tmp_path / "new.csv")])
    assert "30 files" in capsys.readouterr().out
    shipped = {str(Path(line["file"]).relative_to(data)): line for line in read_csv(tmp_path / "new.csv")}
    evaluation = pacfno.evaluate(run, data=data, out=tmp_path / "out")
    for result in (run, evaluation):
        native = [line for line in read_csv(f"{result.folder}/predictions.csv") if line["resolution"] == "native"]
        assert len(native) == 30 and result.rows[-1]["resolution"] == "native"
        for line in native:
            assert line["predicted"] == shipped[line["file"]]["predicted"]
            assert float(line["probability"]) == pytest.approx(float(shipped[line["file"]]["probability"]), abs=2e-4)


def test_results_are_broken_down_by_size_and_say_where_images_were_enlarged(run):
    (analysis,) = run.results["analysis"].values()
    bands = [(own["least"], own["most"], own["count"]) for own in analysis["sizes"]]
    assert bands == [(6, 14, 9), (20, 31, 9), (32, 35, 6), (50, 50, 3), (200, 200, 3)]
    assert {row["resolution"]: row["enlarged"] for row in run.rows} == {8: False, 16: True, 32: True, "native": False}
    page = Path(run.report).read_text()
    assert "32 px*" in page and "8 px*" not in page and "short sides are 6 to 200 px" in page


def test_the_rule_is_stored_and_frames_a_small_picture_as_a_large_one(run):
    model = pacfno.load(run)
    assert saving.deserialise(saving.model_file(run))[1]["format_version"] == "3"
    sides = [native_view(model)(Picture(picture(size=(side + 3, side)))).shape[1:] for side in (1, 16, 31, 32, 500)]
    assert sides == [(side, side) for side in (1, 14, 27, 32, 32)]


def test_a_model_that_never_saw_a_crop_is_given_small_pictures_whole(shards, tmp_path):
    keys = TINY | {"workers": 1, "augment.smallest_crop": 1, "stage2.epochs": 0}
    run = pacfno.train("demo", data=shards.location, out=tmp_path, **keys)
    assert native_view(pacfno.load(run))(Picture(picture(size=(20, 16)))).shape == (3, 16, 16)


def test_stage_2_takes_in_the_sizes_of_small_data_and_the_papers_recipes_do_not(data, shards, tmp_path):
    small = prepare.open_data(str(data))
    cases = [(small, True), (small, False), (shards, True)]
    plans = [tiny_plan(own, tmp_path / str(n), native_sizes=on) for n, (own, on) in enumerate(cases)]
    assert [plan.stages[1].resolutions for plan in plans] == [(8, 16, 18, 32), (8, 16, 32), (8, 16, 32)]
    assert {plan.resolutions for plan in plans} == {(8, 16, 32)}
    assert not any(
        recipes.configure(name, {}).native_sizes for name in recipes.SHIPPED if name not in ("finetune", "robust")
    )


def test_a_list_of_images_of_different_sizes_is_classified_as_each_is_alone(run):
    model, images = pacfno.load(run), [torch.rand(3, side, side) for side in (9, 32, 9, 20)]
    torch.testing.assert_close(model(images), torch.cat([model(own[None]) for own in images]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "convnext_tiny.in12k_ft_in1k_384", "torchvision/inception_v3"])
def test_a_backbone_takes_its_published_crop_and_interpolation(name):
    from torchvision.models import Inception_V3_Weights

    if name.startswith("torchvision/"):
        transform, size = Inception_V3_Weights.IMAGENET1K_V1.transforms(mean=[0] * 3, std=[1] * 3), 299
    else:
        published = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
        transform = timm.data.create_transform(**published | {"mean": [0] * 3, "std": [1] * 3})
        size = published["input_size"][-1]
    model = Classifier(ModelConfig(backbone="test_resnet", front="resize", size=size), "ab")
    model.preprocessing = published_preprocessing(name)
    for shape in ((500, 375), (60, 90)):
        given = Picture(picture(size=shape, format="PNG"))
        assert (native_view(model)(given) - 255 * transform(Image.fromarray(given.pixels()))).abs().max() < 2.5


def test_a_csv_has_a_line_for_every_file_and_overwrites_no_image(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(tmp_path / "=a.jpg", picture(size=(12, 12))), put(tmp_path / "b.jpg", "no image")
    with pytest.raises(SystemExit, match=r"b\.jpg should end in \.csv"):
        predict.main([run.folder, "--csv", "b.jpg", "=a.jpg"])
    good, _ = pacfno.predict(run, ["=a.jpg", "b.jpg"], csv="out.csv", top=2)
    first, second = read_csv("out.csv")
    assert (first["file"], first["resolution"], second["predicted"]) == ("'=a.jpg", "12", "")
    assert [first["predicted"], first["predicted_2"]] == [own["class"] for own in good["predictions"]]
    assert "not an image" in second["error"]


def test_results_name_their_protocol_and_one_folder_holds_one(run, data, tmp_path):
    pytest.importorskip("imagecorruptions")
    options = {"data": data, "corruptions": "mixed", "severities": [1, 5], "loader": {"processes": 0}}
    camera = pacfno.evaluate(run, out=tmp_path / "a", **options)
    paper = pacfno.evaluate(run, out=tmp_path / "b", protocol="paper", **options)
    for result, protocol, resolutions in ((camera, "camera", [28, 32, "native"]), (paper, "paper", [28, 32])):
        rows = [row for row in result.rows if row["corruption"] == "mixed"]
        assert [(row["resolution"], row["severity"], row["protocol"]) for row in rows] == [
            (r, None, protocol) for r in resolutions
        ]
        assert (
            result.results["protocol"] == protocol
            and f"generated corruptions, {protocol}" in Path(result.report).read_text()
        )
    with pytest.raises(pacfno.RunError, match="protocol was camera, now paper"):
        pacfno.evaluate(run, out=tmp_path / "a", protocol="paper", **options)


@pytest.mark.slow
def test_the_raw_file_answers_as_predict_does(run, data, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    with pytest.raises(SystemExit, match="leave out --size or --raw"):
        export.main([run.folder, str(tmp_path / "m.onnx"), "--raw", "--size", "16"])
    export.main([run.folder, "--raw", str(tmp_path / "m.onnx")])
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    for record in pacfno.predict(run, data / "val"):
        (logits,) = session.run(None, {"images": np.array(Image.open(record["image"]))[None]})[0]
        assert classes[logits.argmax()] == record["predictions"][0]["class"]
