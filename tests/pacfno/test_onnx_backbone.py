from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import pacfno
from cluster.inference.predict import MANY
from pacfno import onnx_backbone
from pacfno.config import ModelConfig
from pacfno.model import Classifier

pytest.importorskip("onnxruntime")


def tiny(**keys):
    torch.manual_seed(0)
    return Classifier(ModelConfig(backbone="test_resnet", pretrained=False, size=32, **keys), "abc").eval()


@pytest.mark.parametrize("keys", [{}, {"wavelet": "ch2.2", "front": "resize"}])
def test_many_images_get_the_answers_that_a_few_do(keys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model, calls = tiny(**keys), []
    backbone = model.backbone
    backbone.register_forward_hook(lambda *_: calls.append(None))
    images = [torch.rand(3, side, side) for side in (9, 20, 50, 32)]
    many = pacfno.predict(model, images * (MANY // 4))
    assert len(calls) == 2 and model.backbone is backbone  # traced, and compared
    for got, expected in zip(many[-4:], pacfno.predict(model, images), strict=True):
        assert got["predictions"] == [pytest.approx(own, abs=1e-5) for own in expected["predictions"]]


@pytest.mark.parametrize(
    "change", [lambda logits: logits + 100 * logits.sum().item(), torch.special.bessel_j0], ids=["frozen", "unknown"]
)
def test_a_backbone_that_does_not_survive_tracing_stays_in_torch(change):
    model = tiny()
    model.backbone.register_forward_hook(lambda _, __, logits: change(logits))
    with ThreadPoolExecutor(1) as pool:
        assert onnx_backbone.fastest_backbone(model, pool) is model.backbone
