"""Detectors: batches of one shape, and export."""

import json

import pytest
import torch

from cluster.cli import export, train
from cluster.tasks.detection import Detection
from data_shards import prepare
from pacfno.config import ModelConfig
from pacfno.creation import create_model
from pacfno.saving import to_bytes
from tests.making import put, scenes


def test_a_detectors_recipe_batches_wide_and_tall_images_apart(tmp_path, monkeypatch):
    pytest.importorskip("pycocotools")
    batches = []

    def loss(task, model, images, objects):  # a detector's own takes seconds, and has its own tests
        batches.append([image.shape[2] > image.shape[1] for image in images])
        return sum(parameter.sum() for parameter in model.detection.head.parameters()) * 0

    monkeypatch.setattr(Detection, "loss", loss)
    monkeypatch.setattr("cluster.training.report.write_report", lambda *_: "")
    boxes = prepare.open_data(str(scenes(tmp_path / "coco", train=24, val=1)))
    words = "--recipe wavecnet-retinanet --model.backbone resnet10t --model.pretrained false --model.size 32"
    words += " --batch_size 4 --stage2.epochs 1 --workers 1 --precision fp32"
    train.main([*words.split(), "--data", boxes.location, "--out", str(tmp_path / "run")])
    assert sorted(batches) == [[False] * 4] * 3 + [[True] * 4] * 3


@pytest.mark.slow
@pytest.mark.parametrize(("detector", "wavelet"), [("faster_rcnn", "ch2.2"), ("retinanet", "haar")])
def test_an_exported_detector_finds_the_models_objects_at_any_size(tmp_path, capsys, detector, wavelet):
    onnxruntime = pytest.importorskip("onnxruntime")
    torch.manual_seed(0)
    config = ModelConfig(backbone="resnet10t", front="resize", size=64, detector=detector, wavelet=wavelet)
    model = create_model(config, "abc").eval()
    for key, parameter in model.named_parameters():  # so that some scores pass the threshold, and others do not
        if key.endswith(("cls_score.bias", "cls_logits.bias")):
            parameter.data.normal_(-3, 2)
    file = put(tmp_path / "model.safetensors", to_bytes(model))
    export.main([str(file), str(tmp_path / "m.onnx")])
    assert "(1, 3, height, width)" in capsys.readouterr().out
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["a", "b", "c"]
    for shape in ((131, 77), (40, 200)):
        image = torch.rand(3, *shape)
        boxes, scores, labels = map(torch.from_numpy, session.run(None, {"images": image[None].numpy()}))
        with torch.no_grad():
            (expected,) = model([image])
        assert len(scores) > 5 and scores.min() > 0.05 and len(scores) == pytest.approx(len(expected["scores"]), abs=2)
        torch.testing.assert_close(scores[:5], expected["scores"][:5], atol=1e-4, rtol=0)
        torch.testing.assert_close(boxes[0], expected["boxes"][0], atol=0.01, rtol=0)
        assert labels[0] == expected["labels"][0]
    with pytest.raises(SystemExit, match="any size already"):
        export.main([str(file), str(tmp_path / "m.onnx"), "--raw"])
