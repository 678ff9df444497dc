import json
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import pacfno
from pacfno import ModelError, saving
from pacfno.backbones import create_backbone, imagenet_synsets
from pacfno.config import ModelConfig
from pacfno.cost import operations
from pacfno.diagnostics import feature_maps, spectral_response
from pacfno.export import export_onnx
from pacfno.model import Classifier
from pacfno.pretrained import fetch_weights, start_model
from pacfno.wavelets.denoise import WaveletDenoise

CLASSES = ["a", "b", "<ü>"]


def tiny(**changes):
    torch.manual_seed(0)
    model = Classifier(ModelConfig(**{"backbone": "test_resnet", "size": 32, "pretrained": False} | changes), CLASSES)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.03 * torch.randn_like(parameter))
    return model.eval()


def saved(model, folder):
    (folder / "model.safetensors").write_bytes(saving.to_bytes(model))
    return folder


def started(classes=CLASSES, **changes):
    config = ModelConfig(**{"backbone": "test_resnet", "size": 32} | changes)
    return start_model(config, classes, fetch_weights(config))


@pytest.mark.parametrize(
    "changes", [{}, {"wavelet": "db2", "stages": 2}, {"front": "resize", "backbone": "torchvision/resnet18"}]
)
def test_a_saved_model_loads_whole(tmp_path, changes):
    model, x = tiny(**changes), torch.rand(2, 3, 9, 14)
    loaded = pacfno.load(saved(model, tmp_path))
    assert torch.equal(loaded(x), model(x)) and loaded.classes == tuple(CLASSES) and not loaded.training


def test_what_is_no_model_is_refused(tmp_path):
    file = tmp_path / "model.safetensors"
    with pytest.raises(ModelError, match="there is no model"):
        pacfno.load(tmp_path)
    for content in (b"text", saving.to_bytes(tiny())[:-9], safetensors.torch.save({"x": torch.zeros(1)})):
        file.write_bytes(content)
        with pytest.raises(saving.DamagedFile, match="not a whole pacfno model"):
            pacfno.load(file)
    file.write_bytes(saving.serialise({}, {"format": "pacfno-model", "format_version": "4"}))
    with pytest.raises(ModelError, match=r"format 4.*upgrade"):
        pacfno.load(file)


@pytest.mark.parametrize(
    ("backbone", "size"),
    [
        ("resnet18.tv_in1k", 224),
        ("inception_v3.tv_in1k", 299),
        ("torchvision/inception_v3", 299),
        ("convnext_tiny.fb_in1k", 224),
        ("vit_base_patch16_224.augreg2_in21k_ft_in1k", 224),
    ],
)
def test_the_papers_backbones_give_every_parameter_a_gradient(backbone, size):
    model = Classifier(ModelConfig(backbone=backbone), CLASSES)
    F.cross_entropy(model(torch.rand(2, 3, 32, 32)), torch.tensor([0, 2])).backward()
    assert model.size == size and model.get_submodule(model.head).out_features == 3
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_a_pretrained_head_keeps_the_rows_of_synsets_and_is_new_for_other_classes(tmp_path, save):
    network, file = (
        create_backbone("test_resnet").network,
        tmp_path / ("w.pth" if save is torch.save else "w.safetensors"),
    )
    save(network.state_dict(), file)
    kept = started([imagenet_synsets(1000)[row] for row in (65, 3)], pretrained=str(file))
    assert torch.equal(kept.model.backbone.fc.weight, network.fc.weight[[65, 3]]) and not kept.new_head
    new = started(pretrained=str(file), wavelet="haar")
    assert torch.equal(new.model.backbone.layer4[0].conv1.weight, network.layer4[0].conv1.weight)
    assert new.new_head and new.stale_statistics and not kept.stale_statistics


def test_an_earlier_run_is_a_start(tmp_path):
    earlier, x = tiny(wavelet="haar"), torch.rand(1, 3, 16, 16)
    start = started(pretrained=str(saved(earlier, tmp_path)), wavelet="haar")
    assert torch.equal(start.model.eval()(x), earlier(x)) and not start.stale_statistics
    assert not started(pretrained=str(tmp_path), branches=4).model.front.blocks[0].spectral.any()
    assert str(tmp_path).encode() not in saving.to_bytes(start.model)
    with pytest.raises(ModelError, match="do not fit resnet18"):
        started(pretrained=str(tmp_path), backbone="resnet18")


def test_weights_that_would_run_code_are_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"x": Trap()}, tmp_path / "w.pth")
    with pytest.raises(ModelError, match="not a weights file"):
        started(pretrained=str(tmp_path / "w.pth"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["resnet81", "resnet18.nothing", "torchvision/resnet81"])
def test_an_unknown_backbone_gets_a_suggestion(name):
    with pytest.raises(ModelError, match=r"unknown backbone.*did you mean"):
        started(backbone=name)


@pytest.mark.parametrize("size", [13, 32])
def test_an_export_matches_for_any_batch(size):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = tiny(wavelet="ch2.2", stages=2), torch.rand(5, 3, size, size)
    content, _ = export_onnx(model, size)
    session = onnxruntime.InferenceSession(content)
    torch.testing.assert_close(
        torch.from_numpy(session.run(None, {"images": x.numpy()})[0]), model(x), atol=1e-3, rtol=0
    )
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == CLASSES
    assert b"site-packages" not in content


def test_denoising_removes_noise_and_at_no_threshold_nothing():
    torch.manual_seed(0)
    noisy = (0.5 + 0.1 * torch.randn(1, 3, 31, 32)).clamp(0, 1)
    torch.testing.assert_close(WaveletDenoise("ch2.2", 0.0)(noisy), noisy)
    assert WaveletDenoise()(noisy).std() < 0.07


def test_diagnostics_and_operations():
    model = Classifier(ModelConfig(backbone="resnet18", front="resize"), imagenet_synsets(1000)).eval()
    assert operations(model, torch.rand(1, 3, 224, 224)) / 2e9 == pytest.approx(
        1.814, abs=0.001
    )  # torchvision's figure
    assert feature_maps(model, torch.rand(1, 3, 32, 32)).shape == (1, 64, 56, 56)
    front = pacfno.PACFNO(16)
    front.blocks[0].spectral.data[1, :, :, 0, 0, 0] = torch.eye(3)
    torch.testing.assert_close(spectral_response(front), torch.tensor([[1.0] * 9, [2.0] + [1.0] * 8]))


def test_importing_and_help_load_neither_torch_nor_ray():
    code = "import pacfno, pacfno.cli, cluster.train, tune.sweep, sys; print({'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
