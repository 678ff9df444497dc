"""The camera model, against Pillow, SciPy and its own stated ranges."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

from cluster.config import recipes
from cluster.config.training import DegradeConfig
from cluster.errors import RunError
from cluster.tasks import camera
from cluster.tasks.camera import CHANCES, Camera
from pacfno.fourier.resample import reduce_to


def only(**changes):
    return Camera(DegradeConfig(**dict.fromkeys(CHANCES) | {"probability": 1} | changes), 0)


def photos(count, side=32):
    coarse = torch.rand(count, 3, 9, 9, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.interpolate(coarse, side, mode="bilinear")


@pytest.mark.parametrize(("quality", "side"), [(10, 48), (30, 32), (30, 21), (75, 48)])
def test_jpeg_does_what_libjpeg_does(quality, side):
    pixels = (photos(1, side) * 255).round()
    Image.fromarray(pixels[0].permute(1, 2, 0).byte().numpy()).save(file := io.BytesIO(), "JPEG", quality=quality)
    wanted = torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1)
    got = 255 * only(jpeg=(quality, quality))(pixels / 255, side, 0, torch.arange(1))
    assert (got - wanted).abs().mean() < 0.4 * (pixels - wanted).abs().mean()


def test_a_round_blur_is_scipys_in_pixels_of_a_224_px_picture():
    images, round_ones = photos(2, 112), np.array([[4.0, 0.3, 1, 0, 0]] * 2)
    wanted = gaussian_filter(images.numpy(), (0, 0, 2, 2), mode="mirror", truncate=6)
    np.testing.assert_allclose(camera.EFFECTS["blur"](images, round_ones, DegradeConfig()), wanted, atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "sigma"),
    [({"noise_falloff": 0}, 16), ({"noise_falloff": 0.5}, 8), ({"noise_falloff": 0, "strength": 0.5}, 8)],
)
def test_noise_has_its_sigma_after_the_reduction_and_differs_between_images(changes, sigma):
    noise = only(noise=(16, 16), **changes)(torch.full((8, 3, 112, 112), 0.5), 56, 0, torch.arange(8)) - 0.5
    np.testing.assert_allclose(255 * noise.std(dim=(1, 2, 3)), sigma, rtol=0.05)
    assert (torch.corrcoef(noise.flatten(1)) - torch.eye(8)).abs().max() < 0.06


def test_haze_contrast_and_exposure_have_their_strengths():
    images, positions = 0.3 + 0.4 * photos(4), torch.arange(4)
    hazy = [only(haze=(0.75, 0.75))(own, 32, 0, positions) for own in (images, 0 * images)]
    torch.testing.assert_close(hazy[0] - hazy[1], images / 4)
    assert hazy[1].std(dim=(2, 3)).min() > 0.01
    flat = only(contrast=(0.25, 0.25))(images, 32, 0, positions)
    torch.testing.assert_close(flat.std(dim=(2, 3)), images.std(dim=(2, 3)) / 4)
    torch.testing.assert_close(only(exposure=(-0.2, -0.2))(images, 16, 0, positions), reduce_to(images, 16) - 0.2)


def test_the_probability_is_the_share_of_images_that_change_and_the_input_stays():
    images = photos(1, 8).repeat(2000, 1, 1, 1)
    degraded = Camera(DegradeConfig(probability=0.3), 0)(images, 8, 0, torch.arange(2000))
    assert (degraded != images).flatten(1).any(dim=1).float().mean() == pytest.approx(0.3, abs=0.03)
    assert (images == images[0]).all() and degraded.min() >= 0 and degraded.max() <= 1


def test_an_images_fate_follows_from_seed_step_and_sample_alone():
    images, positions, config = photos(48), torch.arange(48) * 1000, DegradeConfig(probability=1)
    whole = Camera(config, 0)(images, 16, 5, positions)
    assert set(Camera(config, 0).draw(5, positions.numpy())) == set(CHANCES)
    parts = [Camera(config, 0)(images[at : at + 5], 16, 5, positions[at : at + 5]) for at in range(0, 48, 5)]
    torch.testing.assert_close(torch.cat(parts), whole)
    for seed, step, moved in ((1, 5, 0), (0, 6, 0), (0, 5, 1)):
        assert (Camera(config, seed)(images, 16, step, positions + moved) != whole).flatten(1).any(dim=1).all()


@pytest.mark.parametrize("side", [1, 2, 5])
def test_the_smallest_pictures_pass(side):
    camera = Camera(DegradeConfig(probability=1, strength=4, blur=(32, 32)), 0)
    assert camera(photos(64, side), side, 0, torch.arange(64)).isfinite().all()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"degrade.noise": [20, 5]}, "degrade.noise: the lower bound comes first"),
        ({"degrade.jpeg": [0, 50]}, "degrade.jpeg cannot be"),
        ({"degrade.blur": [2]}, "degrade.blur: give the least and the most"),
    ],
)
def test_a_wrong_range_is_named(values, message):
    with pytest.raises(RunError, match=message):
        recipes.configure("robust", values)
