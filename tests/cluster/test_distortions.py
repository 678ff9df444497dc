"""The distortions that imitate no camera."""

import numpy as np
import pytest
import torch

from cluster.config import recipes
from cluster.config.training import DegradeConfig
from cluster.distributed.context import Context
from cluster.tasks import create_task
from cluster.tasks.camera import seen_corruptions
from cluster.tasks.distortions import EFFECTS, distort
from data_shards.batches import Batch
from pacfno.creation import create_model
from pacfno.fourier.resample import reduce_to
from tests.cluster.test_camera import photos

ALWAYS = DegradeConfig(probability=1, distortions=1)


def values(strength, count=8):
    return np.column_stack([np.full(count, strength), np.random.default_rng(0).random((count, 4))])


@pytest.mark.parametrize("name", EFFECTS)
def test_a_strength_of_zero_changes_nothing(name):
    torch.testing.assert_close(EFFECTS[name](photos(8), values(0)), photos(8))


def test_each_has_its_strength():
    ramp = ((torch.arange(224) + 0.5) / 224).expand(8, 3, 224, 224)
    moved = (EFFECTS["warp"](ramp, values(0.02)) - ramp)[..., 16:-16]
    assert moved.std().item() == pytest.approx(0.02, rel=0.2)
    covered = [EFFECTS["texture"](own, values(0.75)) for own in (ramp, 0 * ramp)]
    torch.testing.assert_close(covered[0] - covered[1], ramp / 4)
    toned = EFFECTS["tone"](torch.tensor([0, 0.5, 1]).expand(8, 3, 1, 3), values(0.1))
    torch.testing.assert_close(toned[..., ::2], torch.tensor([0.0, 1]).expand(8, 3, 1, 2))
    assert toned[..., 1].std().item() == pytest.approx(0.1, rel=0.4)
    assert EFFECTS["waves"](0 * ramp, values(0.1)).std().item() == pytest.approx(0.1 * (1.25 / 2) ** 0.5, rel=0.25)


@pytest.mark.parametrize("side", [1, 5, 32])
def test_an_images_fate_follows_from_seed_step_and_sample_alone(side):
    images, positions = photos(48, side), torch.arange(48) * 1000
    whole = distort(images, ALWAYS, 0, 5, positions)
    parts = [distort(images[at : at + 5], ALWAYS, 0, 5, positions[at : at + 5]) for at in range(0, 48, 5)]
    torch.testing.assert_close(torch.cat(parts), whole)
    assert whole.min() >= 0 and whole.max() <= 1 and torch.equal(images, photos(48, side))
    assert not torch.equal(distort(images, ALWAYS, 0, 6, positions), whole)


@pytest.mark.parametrize(
    ("distortions", "full", "share"), [(0, None, 0.2), (0, 0.9, 0.9), (0.5, 0, 0.5), (0.5, None, 0.6)]
)
def test_steps_at_full_size_have_their_own_share_and_the_teacher_sees_none_of_it(distortions, full, share):
    keys = {"degrade.probability": 0.2, "degrade.distortions": distortions, "degrade.full_size_probability": full}
    config = recipes.configure("demo", keys | {"model.size": 16})
    task = create_task(create_model(config.model, ["a", "b"]), None, config, Context())
    pixels = (255 * photos(1000, 16)).byte()
    for resolution, wanted in ((8, 0.2), (16, share)):
        _, images, clean = task.examples(Batch({16: pixels}, torch.zeros(1000), torch.arange(1000)), resolution, 0)
        changed = (images - reduce_to(clean, resolution)).flatten(1).abs().amax(dim=1) > 1e-6
        assert changed.float().mean().item() == pytest.approx(wanted, abs=0.05)
        torch.testing.assert_close(clean, pixels / 255)


def test_the_warp_makes_the_elastic_transform_a_seen_corruption():
    assert seen_corruptions(ALWAYS) - seen_corruptions(DegradeConfig(probability=1)) == {"elastic_transform"}
    assert not seen_corruptions(DegradeConfig(distortions=1))
