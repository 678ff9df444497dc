"""The least-squares start of a converted backbone."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import update_bn

from cluster.distributed.context import Context
from cluster.training.refit import Refit, _rows, image_count
from pacfno import to_wavecnet
from tests.processes import on_ranks


def pictures(count, seed, side=128):
    coarse = torch.randn(count, 3, 6, 6, generator=torch.Generator().manual_seed(seed))
    return F.interpolate(coarse, side, mode="bicubic")


def trained(name, **options):
    torch.manual_seed(0)
    network = timm.create_model(name, num_classes=0, **options)
    for norm in (own for own in network.modules() if isinstance(own, nn.BatchNorm2d)):
        nn.init.uniform_(norm.weight, 0.5, 1)
        nn.init.ones_(norm.bias)  # or a random network is chaotic, which a trained one is not
    update_bn([pictures(16, 0)], network)
    return network.eval().requires_grad_(False)


def error(network, original):
    ours, theirs = (own.forward_features(pictures(8, 2)) for own in (network, original))
    return ((ours - theirs).square().sum() / theirs.square().sum()).item()


@pytest.mark.parametrize(
    ("name", "options", "mode", "share"),
    [
        ("test_resnet", {}, "low", 0.7),
        ("test_resnet", {}, "blur", 0.7),
        ("test_efficientnet", {"pad_type": "same"}, "low", 0.7),
        (
            "densenet121",
            {"block_config": (2, 2), "growth_rate": 8},
            "average",
            0.85,
        ),  # no norm follows half of its convolutions
    ],
)
def test_it_comes_closer_to_the_original_than_new_statistics_do(name, options, mode, share):
    original = trained(name, **options)
    refitted, measured = (to_wavecnet(copy.deepcopy(original), "ch2.2", mode) for _ in range(2))
    before = copy.deepcopy(original.state_dict())
    Refit(refitted.eval(), original, lambda own: own)(pictures(32, 1))
    update_bn([pictures(32, 1)], measured)
    assert error(refitted, original) < share * error(measured.eval(), original)
    torch.testing.assert_close(original.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet"])
@pytest.mark.parametrize(
    ("images", "most"), [(pictures(1, 1), 1e-4), (pictures(24, 1), 1e-4), (torch.ones(4, 3, 32, 32), 1e-3)]
)
def test_a_network_that_equals_the_original_stays_as_it_is(name, images, most):
    original = trained(name)
    Refit(same := copy.deepcopy(original), original, lambda own: own)(images)
    assert error(same, original) < most


@pytest.mark.parametrize(
    "conv",
    [
        nn.Conv2d(4, 6, (3, 2), 2, (1, 0), groups=2, bias=False),
        nn.Conv2d(4, 4, 3, 1, 2, dilation=2, groups=4, bias=False),
        timm.layers.Conv2dSame(4, 2, 5, 2, bias=False),
    ],
)
def test_the_rows_are_what_the_kernel_reads(conv):
    x = torch.randn(3, 4, 10, 13)
    patches, targets = _rows(conv, x, conv(x), 9)
    weights = conv.weight.reshape(conv.groups, -1, conv.weight[0].numel()).mT
    torch.testing.assert_close(patches[..., :-1] @ weights, targets)


def test_large_feature_maps_leave_room_for_fewer_images():
    network = nn.Conv2d(3, 64, 1)
    assert [image_count(network, torch.zeros(1, 3, side, side)) for side in (32, 256)] == [512, 64]


def refitted_error(context):
    original = trained("test_resnet")
    converted = to_wavecnet(copy.deepcopy(original), "haar").eval()
    Refit(converted, original, context.sum)(pictures(21, 1)[context.rank :: context.world_size])
    return error(converted, original)


def test_ranks_that_share_the_images_fit_as_one_does():
    assert on_ranks(2, refitted_error) == pytest.approx([refitted_error(Context())] * 2, rel=0.01)
