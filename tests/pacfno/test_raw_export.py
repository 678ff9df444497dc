import json

import numpy as np
import pytest
import torch

from data_shards.native import NativeView
from pacfno import ModelError
from pacfno.any_size import AnySize
from pacfno.config import ModelConfig
from pacfno.export import export_onnx, export_raw
from pacfno.model import Classifier
from pacfno.preprocessing import Preprocessing

FRONTS = [
    {"front": "pacfno", "stages": 2, "band": "high"},
    {"front": "pacfno", "size": 33, "branches": 3},
    *({"front": name} for name in ("fno", "uno", "afno")),
    *({"front": "resize", "interpolation": name} for name in ("nearest", "bilinear", "bicubic", "area")),
]


def classifier(rule=None, **keys):
    """With a front that is far from plain enlargement."""
    torch.manual_seed(0)
    model = Classifier(ModelConfig(**{"backbone": "test_resnet", "size": 32, "random_start": True} | keys), "abc")
    for name, parameter in model.front.named_parameters():
        if "spectral" in name or "biases" in name:
            parameter.data.normal_(0, 0.1)
    model.preprocessing = rule or Preprocessing(small="crop")
    return model.eval().requires_grad_(False)


@pytest.mark.parametrize("keys", FRONTS, ids=str)
def test_the_exported_form_of_a_front_is_the_same_function_at_every_side(keys):
    model = classifier(**keys)
    rewritten = AnySize(model).model.front
    for side in range(1, model.size + 1):
        images = torch.randn(2, 3, side, side)
        torch.testing.assert_close(rewritten(images), model.front(images), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("keys", "rule"),
    [
        ({"front": "pacfno"}, Preprocessing(small="crop")),
        ({"front": "resize"}, Preprocessing(crop_fraction=0.95, interpolation="bicubic", small="enlarge", squash=True)),
        pytest.param(FRONTS[0] | {"wavelet": "haar"}, Preprocessing(), marks=pytest.mark.slow),
        *(pytest.param(keys, Preprocessing(), marks=pytest.mark.slow) for keys in FRONTS[2:4] + FRONTS[5:]),
    ],
    ids=str,
)
def test_one_raw_file_takes_pictures_of_any_size(keys, rule):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, view = classifier(rule, **keys), NativeView(32, **rule.model_dump())
    session = onnxruntime.InferenceSession(export_raw(model, view.of)[0])
    (given,), (logits,) = session.get_inputs(), session.get_outputs()
    assert (given.name, given.type, given.shape) == ("images", "tensor(uint8)", ["batch", "height", "width", 3])
    assert (logits.name, logits.shape) == ("logits", ["batch", 3])
    for shape in [
        (1, 1),
        (2, 9),
        (3, 3),
        (12, 17),
        (20, 20),
        (31, 40),
        (32, 32),
        (35, 34),
        (36, 90),
        (37, 37),
        (300, 201),
    ]:
        images = np.random.default_rng(0).integers(0, 256, (2, *shape, 3), dtype=np.uint8)
        expected = model(torch.stack([view.of(own) for own in torch.from_numpy(images).permute(0, 3, 1, 2)]) / 255)
        resized = min(shape) >= rule.resized_from(32)  # which onnxruntime rounds in its own way
        np.testing.assert_allclose(session.run(None, {"images": images})[0], expected, atol=5e-3 if resized else 1e-4)
    assert json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])["in_graph"]


def test_a_plain_file_records_the_preprocessing_that_its_user_must_do():
    onnx = pytest.importorskip("onnx")
    content, _ = export_onnx(classifier(front="resize"), 32)
    metadata = {own.key: json.loads(own.value) for own in onnx.load_from_string(content).metadata_props}
    assert metadata["classes"] == ["a", "b", "c"]
    assert metadata["preprocessing"].items() >= {"size": 32, "crop_fraction": 0.875, "in_graph": False}.items()


def test_a_raw_file_that_would_preprocess_otherwise_is_not_written():
    pytest.importorskip("onnxruntime")
    with pytest.raises(ModelError, match="nothing was written"):
        export_raw(classifier(Preprocessing(small="enlarge"), front="resize"), NativeView(32, 0.7, small="enlarge").of)
    with pytest.raises(ModelError, match="export each size with --size"):
        export_raw(classifier(front="afno"), NativeView(32).of)
    grids = Classifier(ModelConfig(backbone="resnet16_3d", front="resize"), "ab")
    with pytest.raises(ModelError, match="--raw is for images"):
        export_raw(grids, NativeView(32).of)
