"""The other ways to down-sample, and the 3D networks."""

import copy

import pytest
import timm
import torch
from timm.layers import BlurPool2d
from torch import nn

from pacfno import DWT, ModelError, WaveletDownsample, to_wavecnet
from pacfno.backbones import create_backbone


@pytest.mark.parametrize("wavelet", ["haar", "ch2.2", "db3"])
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_average_and_concat_are_made_of_all_the_bands(wavelet, dims):
    x = torch.randn(2, 3, *[7, 10, 6][:dims], dtype=torch.float64)
    bands = torch.stack(DWT(wavelet, dims)(x), dim=2)
    torch.testing.assert_close(WaveletDownsample(wavelet, dims, mode="average")(x), bands.mean(dim=2))
    torch.testing.assert_close(WaveletDownsample(wavelet, dims, mode="concat")(x), bands.flatten(1, 2))


@pytest.mark.parametrize("name", ["resnet18", "torchvision/resnet18"])
@pytest.mark.parametrize(("mode", "count"), [("average", 11_689_512), ("blur", 11_689_512), ("concat", 21_622_312)])
def test_resnet18_has_the_papers_parameters(name, mode, count):
    model = to_wavecnet(create_backbone(name).network, "ch2.2", mode)
    assert sum(parameter.numel() for parameter in model.parameters()) == count
    assert model(torch.randn(2, 3, 65, 70)).shape == (2, 1000)


@pytest.mark.parametrize("name", ["torchvision/resnet18", "grouped"])
def test_concat_starts_as_the_low_band_and_learns_from_the_others(name):
    grouped = timm.models.ResNet(
        timm.models.resnet.Bottleneck, (1, 1, 1, 1), cardinality=4, base_width=4, zero_init_last=False
    )
    original = (grouped if name == "grouped" else create_backbone(name).network).eval()
    x = torch.randn(1, 3, 64, 64)
    low, wide = to_wavecnet(copy.deepcopy(original), "ch2.2"), to_wavecnet(original, "ch2.2", "concat")
    torch.testing.assert_close(wide(x), low(x), rtol=1e-3, atol=1e-2)
    wide(x).sum().backward()
    widened = [p for key, p in wide.named_parameters() if p.shape != dict(low.named_parameters()).get(key, p).shape]
    assert len(widened) >= 7 and all(p.grad[p == 0].any() for p in widened)


def test_concat_widens_vggs_first_linear_layer_and_refuses_densenet():
    with torch.device("meta"):
        vgg = to_wavecnet(create_backbone("torchvision/vgg16_bn").network, "haar", "concat")
        dense = create_backbone("densenet121").network
    assert vgg.classifier[0].in_features == 4 * 25088
    assert vgg(torch.zeros(2, 3, 224, 224, device="meta")).shape == (2, 1000)
    with pytest.raises(ModelError, match="concat mode"):
        to_wavecnet(dense, "haar", "concat")
    assert isinstance(dense.features.pool0, nn.MaxPool2d)


def test_blur_is_timms_antialiased_resnet_with_blurred_shortcuts():
    theirs = timm.create_model("resnetblur18", zero_init_last=False).eval()
    ours = to_wavecnet(timm.create_model("resnet18"), None, "blur").eval()
    ours.load_state_dict(theirs.state_dict())
    for layer in (theirs.layer2, theirs.layer3, theirs.layer4):
        layer[0].downsample[0].stride = (1, 1)
        layer[0].downsample.insert(0, BlurPool2d())
    x = torch.randn(1, 3, 64, 64)
    torch.testing.assert_close(ours(x), theirs(x))


@pytest.mark.parametrize(("name", "layers", "low_bands"), [("vgg9_3d", 9, 4), ("resnet16_3d", 16, 7)])
def test_3d_networks_convert_like_any_other(name, layers, low_bands):
    with torch.device("meta"):
        model = create_backbone(name, 40).network
    weighted = [m for m in model.modules() if isinstance(m, (nn.Conv3d, nn.Linear))]
    assert sum(getattr(m, "kernel_size", None) != (1, 1, 1) for m in weighted) == layers
    keys = list(model.state_dict())
    to_wavecnet(model, "ch3.3")
    assert list(model.state_dict()) == keys
    assert [m.dims for m in model.modules() if isinstance(m, WaveletDownsample)] == [3] * low_bands
    assert model(torch.zeros(2, 1, 32, 32, 32, device="meta")).shape == (2, 40)
    with pytest.raises(ModelError, match="2D networks only"):
        to_wavecnet(create_backbone("resnet16_3d").network, None, "blur")
