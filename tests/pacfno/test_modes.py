"""The other ways to down-sample, and the 3D networks."""

import copy

import pytest
import timm
import torch
import torchvision
from timm.layers import BlurPool2d
from torch import nn

from pacfno import DWT, ModelError, WaveletDownsample, to_wavecnet
from pacfno.backbones import create_backbone
from pacfno.norms import batch_norms

SMALL = {
    "grouped": lambda: timm.models.ResNet(timm.models.resnet.Bottleneck, (1, 1, 1, 1), cardinality=4, base_width=4),
    "timm's DenseNet": lambda: timm.models.DenseNet(growth_rate=4, block_config=(2, 3, 2)),
    "torchvision's DenseNet": lambda: torchvision.models.DenseNet(4, (2, 3, 2), num_init_features=8),
    "timm's VGG": lambda: timm.models.VGG([4, "M", 8, "M", 8, "M", 8, "M", 8, "M"], mlp_ratio=0.01),
}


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


@pytest.mark.parametrize("name", ["torchvision/resnet18", *SMALL])
def test_concat_starts_as_the_low_band_and_learns_from_the_others(name):
    original = (SMALL[name]() if name in SMALL else create_backbone(name).network).eval()
    for norm in batch_norms(original).values():  # so that a channel in the wrong place shows
        nn.init.uniform_(norm.weight, 0.5, 1.5), nn.init.normal_(norm.running_mean, std=0.1)
    original = original.double()
    x = torch.randn(1, 3, 64, 64, dtype=torch.float64)
    low, wide = to_wavecnet(copy.deepcopy(original), "ch2.2"), to_wavecnet(original, "ch2.2", "concat")
    torch.testing.assert_close(wide(x), low(x))
    wide(x).sum().backward()
    widened = [p for key, p in wide.named_parameters() if p.shape != dict(low.named_parameters()).get(key, p).shape]
    assert len(widened) >= 5 and all(p.grad[p == 0].any() for p in widened if p.ndim > 1)


@pytest.mark.parametrize(("name", "layer"), [("torchvision/vgg16_bn", "classifier.0"), ("vgg16_bn", "pre_logits.fc1")])
def test_concat_widens_the_first_layer_of_vggs_head(name, layer):
    with torch.device("meta"):
        vgg = to_wavecnet(create_backbone(name).network, "haar", "concat")
    assert vgg.get_submodule(layer).weight[0].numel() == 4 * 25088
    assert vgg(torch.zeros(2, 3, 224, 224, device="meta")).shape == (2, 1000)


def test_concat_refuses_what_it_cannot_widen():
    model = create_backbone("test_efficientnet").network
    before = repr(model)
    with pytest.raises(ModelError, match="concat mode"):
        to_wavecnet(model, "haar", "concat")
    assert repr(model) == before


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
