import copy

import pytest
import torch
from torch import nn

from pacfno.attacks import create_attack


@pytest.fixture
def scene():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten(), nn.Linear(8 * 14 * 14, 5)
    ).eval()
    model[-1].weight.data *= 20  # logits as far apart as a trained model's
    images = (torch.rand(16, 3, 16, 16) * 1.4 - 0.2).clamp(0, 1)
    return model, images, model(images).argmax(dim=1), torch.rand_like(images) * 2 - 1


@pytest.mark.parametrize("name", ["fgsm", "ifgsm", "iterll", "rfgsm", "pgd", "cw"])
def test_an_attack_fools_within_its_bound_and_leaves_the_model_alone(scene, name):
    model, images, labels, noise = scene
    before, originals = copy.deepcopy(model.state_dict()), images.clone()
    attacked = create_attack(name, 32 / 255)(model, images, labels, noise)
    assert attacked.min() >= 0 and attacked.max() <= 1 and not attacked.requires_grad
    if name == "cw":
        assert (attacked - images).flatten(1).norm(dim=1).mean() < 32 / 255 * 768**0.5 / 2
    else:
        assert (attacked - images).abs().max() == pytest.approx(32 / 255, abs=1e-6)
    assert (model(attacked).argmax(dim=1) == labels).float().mean() < 0.3
    torch.testing.assert_close((model.state_dict(), images), (before, originals), atol=0, rtol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_fgsm_is_its_equation(scene):
    model, images, labels, noise = scene
    x = images.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(model(x), labels), x)
    torch.testing.assert_close(
        create_attack("fgsm", 0.02)(model, images, labels, noise), (images + 0.02 * gradient.sign()).clamp(0, 1)
    )


def test_least_likely_reaches_the_least_likely_class(scene):
    model, images, labels, noise = scene
    attacked = create_attack("iterll", 0.2)(model, images, labels, noise)
    assert torch.equal(model(attacked).argmax(dim=1), model(images).argmin(dim=1))
