import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pacfno
from pacfno import PACFNO, ModelError
from pacfno.config import ModelConfig
from pacfno.fourier import rivals
from pacfno.fourier.resample import from_low_modes, low_modes
from pacfno.fronts import create_front
from pacfno.model import Classifier
from pacfno.saving import to_bytes
from tests.making import put

RIVALS = ["fno", "uno", "afno"]


def front(name, size=32, **options):
    torch.manual_seed(0)
    return create_front(size, ModelConfig(front=name, **options))


def wave(height, width, down, across):
    y, x = ((torch.arange(side, dtype=torch.float64) + 0.5) / side for side in (height, width))
    return torch.cos(2 * math.pi * (down * y[:, None] + across * x) + 0.3)


@pytest.mark.parametrize("name", RIVALS)
@pytest.mark.parametrize("shape", [(4, 4), (9, 14), (32, 20), (32, 32), (50, 41)])
def test_an_untrained_rival_is_the_resize_baseline(name, shape):
    x = torch.randn(2, 3, *shape)
    torch.testing.assert_close(front(name).eval()(x), front("resize")(x), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("name", RIVALS)
def test_every_weight_of_a_rival_comes_to_learn(name):
    model, x = front(name), torch.randn(4, 3, 16, 16)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            F.mse_loss(model(x), front("resize")(x).roll(2, -1)).backward()
        optimizer.step()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in model.parameters())


def test_fno_has_the_authors_size():
    assert round(sum(parameter.numel() for parameter in rivals.fno(224).parameters()) / 1e6, 2) == 2.37


@pytest.mark.parametrize("side", [25, 32])
def test_a_fourier_layer_is_the_papers_equation(side):
    layer, h = rivals.FourierLayer(4, 5, 6, identity=False).double(), torch.randn(2, 4, side, side, dtype=torch.float64)
    bins, kept = torch.fft.rfft2(h), torch.arange(-6, 6)
    filtered = bins.new_zeros(2, 5, side, side // 2 + 1)
    filtered[:, :, kept, :6] = torch.einsum(
        "oiyx,biyx->boyx", torch.view_as_complex(layer.spectral), bins[:, :, kept, :6]
    )
    mixed = F.conv2d(h, layer.pointwise.weight[..., None, None], layer.pointwise.bias)
    torch.testing.assert_close(layer(h, (side, side)), torch.fft.irfft2(filtered, (side, side)) + mixed)


def test_an_adaptive_layer_is_a_complex_mlp_for_each_block():
    layer, h = rivals.AdaptiveLayer(12, 8, False, blocks=2).double(), torch.randn(2, 8, 12, 12, dtype=torch.float64)
    nn.init.normal_(layer.biases, std=0.1)
    z = torch.fft.rfft2(h, norm="ortho").unflatten(1, (2, 4))
    for weights, bias, act in zip(layer.weights, layer.biases, (F.relu, lambda v: F.softshrink(v, 0.01)), strict=True):
        z = torch.einsum("koi,bkiyx->bkoyx", torch.complex(*weights), z) + torch.complex(*bias.chunk(2, 1))[..., None]
        z = torch.complex(act(z.real), act(z.imag))
    expected = torch.fft.irfft2(z.flatten(1, 2), (12, 12), norm="ortho") + layer.pointwise(h)
    torch.testing.assert_close(layer(h, (12, 12)), expected)


@pytest.mark.parametrize(("down", "across", "passes"), [(0, 0, 1), (-3, 2, 1), (4, 0, 1), (5, 5, 1), (2, 6, 0)])
def test_low_modes_carry_a_plane_wave_to_another_size(down, across, passes):
    enlarged = from_low_modes(low_modes(wave(13, 16, down, across), 6), (40, 33))
    torch.testing.assert_close(enlarged, passes * wave(40, 33, down, across))


@pytest.mark.parametrize(("band", "changed"), [("low", [1, 0]), ("high", [0, 1]), ("all", [1, 1])])
def test_a_band_confines_what_the_spectral_weights_do(band, changed):
    model = PACFNO(64, 1, 1, band).double().eval()
    x = torch.stack([wave(32, 32, -11, 11), wave(32, 32, 3, 12)])[:, None].expand(2, 3, 32, 32)
    before = model(x)
    nn.init.constant_(model.blocks[0].spectral, 0.1)
    assert ((model(x) - before).abs().amax(dim=(1, 2, 3)) > 1e-6).tolist() == changed


@pytest.mark.parametrize("name", ["pacfno", *RIVALS])
def test_a_random_start_is_no_enlargement(name):
    x = torch.randn(2, 3, 16, 16)
    assert (front(name, random_start=True)(x) - front("resize")(x)).abs().mean() > 0.3


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "area"])
def test_interpolations(mode):
    x = torch.randn(1, 3, 10, 12)
    assert torch.equal(front("resize", interpolation=mode)(x), F.interpolate(x, (32, 32), mode=mode))


@pytest.mark.parametrize("name", RIVALS)
def test_a_rival_is_saved_and_loaded(name, tmp_path):
    config = ModelConfig(backbone="test_resnet", size=32, front=name, random_start=True)
    model, x = Classifier(config, "ab").eval(), torch.rand(2, 3, 12, 12)
    torch.testing.assert_close(pacfno.load(put(tmp_path / "m.safetensors", to_bytes(model)))(x), model(x))


@pytest.mark.parametrize(("side", "scale"), [(4, 4), (8, 4), (12, 4), (16, 2), (31, 2), (32, 1)])
def test_super_resolution_takes_any_module_and_the_least_scale_that_reaches(side, scale):
    model = Classifier(ModelConfig(backbone="test_resnet", size=32, front="resize"), "ab").eval()
    x = torch.rand(1, 3, side, side)
    expected = model(F.interpolate(x, scale_factor=scale))
    model.super_resolve({own: nn.Sequential(nn.Upsample(scale_factor=own), nn.Dropout()) for own in (2, 4)})
    model.front.train()  # which must not reach the networks
    torch.testing.assert_close(model(x), expected)
    with pytest.raises(ModelError, match="resize front"):
        model.interpolate("area")


@pytest.mark.parametrize("name", ["pacfno", "resize", "sr", *RIVALS])
@pytest.mark.parametrize("shape", [(90, 70), (32, 70), (12, 70)])
def test_a_large_image_gives_what_its_front_makes_of_it(name, shape):
    config = ModelConfig(backbone="test_resnet", size=32, front=name.replace("sr", "resize"))
    model = Classifier(config, ["a", "b"]).eval()
    if name == "sr":
        model.super_resolve({2: nn.Upsample(scale_factor=2)})
    images = torch.rand(2, 3, *shape)
    expected = model.front((images - model.mean) / model.std)
    torch.testing.assert_close(model.backbone_input(images), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("name", ["pacfno", "resize"])
def test_a_bfloat16_model_takes_a_large_image(name):
    model = Classifier(ModelConfig(backbone="test_resnet", size=32, front=name), ["a", "b"]).eval()
    images = torch.rand(2, 3, 90, 70)
    expected = model(images)
    torch.testing.assert_close(model.bfloat16()(images.bfloat16()).float(), expected, atol=0.05, rtol=0.05)


@pytest.mark.parametrize(("name", "spectral"), [("pacfno", 1), ("fno", 4), ("uno", 5), ("afno", 0)])
def test_a_front_names_its_parameter_groups(name, spectral):
    model = Classifier(ModelConfig(backbone="test_resnet", size=32, front=name), "ab")
    groups = model.parameter_groups()
    named = {key: groups[parameter] for key, parameter in model.named_parameters()}
    assert [key.rpartition(".")[2] for key, group in named.items() if group == "spectral"] == ["spectral"] * spectral
    assert all(key.startswith("front.") == (group in ("front", "spectral")) for key, group in named.items())
    assert [key for key, group in named.items() if group == "head"] == ["backbone.fc.weight", "backbone.fc.bias"]


def test_options_that_the_front_ignores_are_named():
    assert ModelConfig(front="fno", stages=2, random_start=True).ignored_keys == ["model.stages"]
    assert ModelConfig(stages=2, interpolation="area").ignored_keys == ["model.interpolation"]
    assert ModelConfig(front="resize").ignored_keys == []


NEW_FRONT = """
from torch import nn

def create(size, stages):
    return nn.Sequential(nn.Upsample(size), *(nn.Conv2d(3, 3, 1) for _ in range(stages)))
"""
USE_OF_NEW_FRONT = """
import sys
from pacfno.fronts import FRONTS, Front
FRONTS["learned"] = Front("learned:create", ("stages",))

from cluster.config import keys, recipes
from tune.space import Space
config = recipes.configure("demo", {"model.front": "learned", "model.stages": 3})
assert "learned" in dict(keys.fields(type(config)))["model.front"].description and "torch" not in sys.modules
tried = ["model.stages", "model.branches", "optimizer.front_lr_scale", "optimizer.spectral_lr_scale"]
assert [Space({}, {}).matters(key, keys.values_of(config)) for key in tried] == [True, False, True, False]

import pathlib, torch, pacfno
from cluster.training.optimizer import peak_rates
from pacfno.creation import create_model
from pacfno.saving import to_bytes
model, x = create_model(config.model, "ab").eval(), torch.rand(1, 3, 9, 9)
rates = peak_rates(model, False, config.stage2, config.optimizer)
assert [rates[parameter] for parameter in model.front.parameters()] == [config.stage2.lr] * 6
pathlib.Path("model.safetensors").write_bytes(to_bytes(model))
assert torch.equal(pacfno.load(".")(x), model(x))
"""


def test_a_new_front_takes_one_file_and_one_line(tmp_path):
    put(tmp_path / "learned.py", NEW_FRONT)
    code = f"import sys; sys.path += {sys.path!r}\n{USE_OF_NEW_FRONT}"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
