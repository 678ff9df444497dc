import io
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

from data_shards import ShardLoader
from data_shards.corruptions import CorruptedViews, corrupted, mixed_draw
from data_shards.fast_corruptions import FAST
from data_shards.images import Picture
from data_shards.native import NativeView
from data_shards.views import as_tensor, centre_view, resize
from tests.making import picture

library = pytest.importorskip("imagecorruptions")


def flat(side):
    Image.new("RGB", (side, side), (128, 128, 128)).save(file := io.BytesIO(), "PNG")
    return Picture(file.getvalue())


@pytest.mark.parametrize("name", FAST)
def test_a_vectorised_corruption_gives_the_librarys_pixels(name):
    pixels = np.random.default_rng(0).integers(0, 256, (56, 70, 3), dtype=np.uint8)
    pixels[:8], pixels[8:16], pixels[16:20] = 0, 90, 255  # where hue and saturation are undefined
    for severity in range(1, 6):
        np.random.seed(5)
        expected = library.corrupt(pixels, severity, name, **({"seed": 5} if name == "glass_blur" else {}))
        assert np.abs(FAST[name](pixels, severity).clip(0, 255).astype(np.uint8) - expected.astype(int)).max() <= 1


def test_a_cameras_noise_has_its_full_strength_at_every_resolution_and_the_papers_is_averaged_away():
    rules = [NativeView(64), NativeView(64, small="enlarge")]
    camera, paper = (
        CorruptedViews("gaussian_noise", [1], [16, 32, *rules], 0, protocol)(flat(20), 0)
        for protocol in ("camera", "paper")
    )
    assert [camera[1, r].float().std() for r in (16, 32, rules[0])] == pytest.approx([0.08 * 255] * 3, rel=0.1)
    assert paper[1, 32].float().std() < 3
    # A rule that enlarges does so after the sensor, so neighbours share their noise.
    enlarged = camera[1, rules[1]].float()
    assert enlarged.shape == (3, 64, 64) and enlarged.diff().std() < enlarged.std() / 2 and enlarged.std() > 10


def test_weather_comes_before_the_reduction_and_noise_after_it_however_a_chain_is_written():
    source = Picture(picture(size=(300, 260)))
    crop = centre_view(as_tensor(source.pixels()), 224).permute(1, 2, 0).contiguous().numpy()
    foggy = resize(as_tensor(corrupted(crop, "shot_noise+fog", 2, 0, 7, ["fog"])), 24, 24)
    expected = corrupted(foggy.permute(1, 2, 0).contiguous().numpy(), "shot_noise+fog", 2, 0, 7, ["shot_noise"])
    assert torch.equal(CorruptedViews("shot_noise+fog", [2], [24], 0)(source, 7)[2, 24], as_tensor(expected))


def test_the_papers_protocol_saves_the_corrupted_crop_as_a_jpeg_of_quality_85():
    source = Picture(picture(size=(300, 260)))
    plain, saved = (
        CorruptedViews("impulse_noise", [2], [224], 0, protocol)(source, 7)[2, 224].permute(1, 2, 0).numpy()
        for protocol in ("paper_no_jpeg", "paper")
    )
    Image.fromarray(plain).save(file := io.BytesIO(), "JPEG", quality=85)
    assert np.array_equal(saved, np.array(Image.open(file))) and not np.array_equal(saved, plain)


def test_mixed_deals_every_corruption_and_severity_equally_often():
    drawn = Counter(mixed_draw(range(1, 6), 0, position) for position in range(150))
    assert len(drawn) == 75 and set(drawn.values()) == {2}
    assert {name for name, _ in drawn} == set(library.get_corruption_names("common"))
    name, severity = mixed_draw([2, 4], 3, 11)
    mixed, alone = (CorruptedViews(own, [2, 4], [16], 3)(flat(40), 11) for own in ("mixed", name))
    assert list(mixed) == [(None, 16)] and torch.equal(mixed[None, 16], alone[severity, 16])


@pytest.mark.parametrize("side", [1, 3, 9])
def test_a_tiny_picture_takes_every_corruption_at_its_own_size(side):
    for position in range(15):
        (view,) = CorruptedViews("mixed", [5], [NativeView(32)], 0)(flat(side), position).values()
        assert view.shape == (3, side, side)


def test_loader_processes_make_the_same_pixels(shards):
    viewer, made = CorruptedViews("mixed", [3], [16, NativeView(64)], 0), []
    for workers in (0, 2):
        with ShardLoader(shards, "val", 4, [16], workers=workers) as loader:
            made.append(
                {
                    (position, key): view.tolist()
                    for batch in loader.viewed(viewer)
                    for key, views in batch.views.items()
                    for position, view in zip(batch.indices.tolist(), views, strict=True)
                }
            )
    assert made[0] == made[1] and len(made[0]) == 42
