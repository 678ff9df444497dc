import copy

import pytest
import torch
from timm.layers import Conv2dSame
from torch import nn

from benchmarks.plain import PlainWaveResNet
from pacfno import ModelError, WaveletDownsample, to_wavecnet
from pacfno.backbones import create_backbone


def network(name):
    return create_backbone(name).network.eval()


@pytest.mark.parametrize("name", ["resnet18", "torchvision/resnet18"])
@pytest.mark.parametrize("wavelet", ["haar", "ch2.2", "db3"])
def test_resnet18_equals_the_papers_network(name, wavelet):
    original = network(name).double()
    plain, fast = PlainWaveResNet(original, wavelet), to_wavecnet(original, wavelet)
    x = torch.randn(1, 3, 37, 32, dtype=torch.float64, requires_grad=True)
    ours, theirs = fast(x), plain(x)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        torch.autograd.grad(ours.square().sum(), [x, *fast.parameters()]),
        torch.autograd.grad(theirs.square().sum(), [x, *plain.parameters()]),
    )
    assert sum(p.numel() for p in fast.parameters()) == 11_689_512


@pytest.mark.parametrize("library", ["", "torchvision/"])
@pytest.mark.parametrize(
    ("name", "low_bands"),
    [("resnet34", 7), ("resnet50", 7), ("resnet101", 7), ("resnext50_32x4d", 7), ("vgg16_bn", 5), ("densenet121", 4)],
)
def test_keeps_keys_and_feature_sizes(library, name, low_bands):
    with torch.device("meta"):
        model = network(library + name)
    x, keys, shapes = torch.zeros(1, 3, 225, 231, device="meta"), list(model.state_dict()), []
    for child in model.children():
        child.register_forward_hook(lambda _, __, output: shapes.append(output.shape))
    converted = to_wavecnet(copy.deepcopy(model), "ch3.3")
    if hasattr(converted, "maxpool"):
        converted.maxpool.register_forward_hook(lambda _, __, output: shapes.append(output.shape))
    shapes.clear()
    model(x), converted(x)
    assert shapes[: len(shapes) // 2] == shapes[len(shapes) // 2 :]
    assert list(converted.state_dict()) == keys
    assert sum(isinstance(m, WaveletDownsample) for m in converted.modules()) == low_bands
    assert sum(isinstance(m, nn.Conv2d) and m.stride != (1, 1) for m in converted.modules()) <= 1


@pytest.mark.parametrize("name", ["resnet50", "torchvision/resnet50"])
def test_a_bottlenecks_low_band_follows_its_activation(name):
    block = to_wavecnet(network(name), "db2").layer2[0]
    x, low = torch.randn(1, 256, 6, 6), WaveletDownsample("db2")

    def conv(layer, h):
        return nn.functional.conv2d(h, layer.weight, padding=layer.padding)

    nn.init.ones_(block.bn3.weight)
    h = block.bn2(conv(block.conv2, block.bn1(conv(block.conv1, x)).relu())).relu()
    expected = block.bn3(conv(block.conv3, low(h))) + block.downsample[1](conv(block.downsample[0], low(x)))
    torch.testing.assert_close(block(x), expected.relu())


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("vit_tiny_patch16_224", "VisionTransformer: it has no pool or convolution of stride 2"),
        ("torchvision/inception_v3", "Inception3: .*Mixed_6a.branch3x3.conv"),
    ],
)
def test_refuses_by_name_and_changes_nothing(name, words):
    model = network(name)
    before = repr(model)
    with pytest.raises(ModelError, match=words):
        to_wavecnet(model, "haar")
    assert repr(model) == before


@pytest.mark.parametrize("kernel", [1, 2, 3, 5])
@pytest.mark.parametrize("shape", [(32, 32), (33, 33), (32, 35)])
@pytest.mark.parametrize(
    ("wavelet", "mode", "gain", "pixels_out"),
    [("ch2.2", "low", 2, 0), (None, "blur", 1, 0), ("haar", "average", 0.5, 0), ("haar", "low", 2, 0.5)]
    + [(name, "low", 2, 0.5) for name in ("db2", "db4", "sym5", "ch3.3")],
)
def test_same_padding_keeps_its_grid(kernel, shape, wavelet, mode, gain, pixels_out):
    """The input is each pixel's own coordinates, so the output says where it was sampled."""
    conv = Conv2dSame(2, 2, kernel, stride=2, groups=2, bias=False)
    nn.init.constant_(conv.weight, 1 / kernel**2)
    stem = nn.Conv2d(2, 2, 1, groups=2, bias=False)
    nn.init.ones_(stem.weight)
    original = nn.Sequential(stem, conv).double()
    converted = to_wavecnet(copy.deepcopy(original), wavelet, mode)
    places = torch.stack(torch.meshgrid(*map(torch.arange, shape), indexing="ij"))[None].double()
    ours, theirs = converted(places) / gain, original(places)
    assert ours.shape == theirs.shape
    assert (ours - theirs)[..., 4:-4, 4:-4].abs().max() <= pixels_out + 1e-4


@pytest.mark.parametrize("side", [64, 67])
@pytest.mark.parametrize(("wavelet", "mode"), [("haar", "low"), ("ch2.2", "low"), (None, "blur")])
def test_converts_a_tensorflow_efficientnet(side, wavelet, mode):
    model = network("tf_efficientnet_b0.ns_jft_in1k")
    converted, x = to_wavecnet(copy.deepcopy(model), wavelet, mode), torch.randn(1, 3, side, 64)
    ours, theirs = (own.forward_intermediates(x, intermediates_only=True) for own in (converted, model))
    assert [maps.shape for maps in ours] == [maps.shape for maps in theirs]
    assert list(converted.state_dict()) == list(model.state_dict())
    assert [name for name, m in converted.named_modules() if getattr(m, "stride", 1) == (2, 2)] == ["conv_stem"]


def test_refuses_to_convert_twice():
    with pytest.raises(ModelError, match="already"):
        to_wavecnet(to_wavecnet(network("test_resnet"), "haar"), "db2")
