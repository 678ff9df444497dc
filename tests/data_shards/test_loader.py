import gc
import io
import json
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional as reference

from data_shards import DataError, ShardLoader, prepare, reader
from data_shards.images import Picture
from data_shards.views import Augmentation, centre_view, detection_views, evaluation_views, training_views
from tests.making import class_folders, foreign_shards, picture


def steps_of(shards, batch_size, ranks=1, epoch=0, start=0, **options):
    """Each step's indices and pixels, over all ranks."""
    loaders = [ShardLoader(shards, "train", batch_size, [8], rank=r, world_size=ranks, **options) for r in range(ranks)]
    streams = [list(loader.epoch(epoch, start)) for loader in loaders]
    return [
        (torch.cat([b.indices for b in batches]).tolist(), torch.cat([b.views[8] for b in batches]).tolist())
        for batches in zip(*streams, strict=True)
    ]


@pytest.mark.parametrize("sizes", [(7, 13, 29), (49,)])
@pytest.mark.parametrize(("ranks", "workers"), [(2, 0), (3, 0), (1, 2), (3, 2)])
def test_steps_do_not_depend_on_ranks_or_processes(tmp_path, sizes, ranks, workers):
    foreign_shards(tmp_path, (3,), split="val")
    shards = prepare.open_data(str(foreign_shards(tmp_path, sizes)))
    alone = steps_of(shards, 5)
    assert len({index for indices, _ in alone for index in indices}) == 45
    assert steps_of(shards, 5, ranks, workers=workers) == alone


def test_torchvisions_augmentations_follow_from_the_seed_and_leave_the_global_state(shards):
    augmentation, before = Augmentation(policy="rand", erasing=0.5), torch.get_rng_state()
    alone = steps_of(shards, 6, augmentation=augmentation)
    assert torch.equal(before, torch.get_rng_state())
    torch.manual_seed(5)
    assert steps_of(shards, 6, 2, workers=2, augmentation=augmentation) == alone != steps_of(shards, 6)


def test_epochs_and_seeds_differ(shards):
    orders = [steps_of(shards, 8, epoch=epoch, seed=seed)[0][0] for seed, epoch in ((0, 0), (0, 1), (1, 0))]
    assert len(set(map(tuple, orders))) == 3


@pytest.mark.parametrize("start", [0, 2, 5, 6])
def test_resuming_gives_the_rest_and_later_epochs_are_whole(shards, start):
    loader = ShardLoader(shards.location, "train", 8, [8])
    for epoch, first in ((3, start), (4, 0), (5, 0)):
        got = [batch.indices.tolist() for batch in loader.epoch(epoch, start_step=first)]
        assert got == [indices for indices, _ in steps_of(shards, 8, epoch=epoch)][first:]


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (2, 0), (4, 0), (2, 2), (25, 0)])
def test_evaluation_counts_each_sample_once(shards, ranks, workers):
    loaders = [ShardLoader(shards, "val", 4, [8], rank=r, world_size=ranks, workers=workers) for r in range(ranks)]
    assert sorted(i for loader in loaders for batch in loader.epoch(0) for i in batch.indices.tolist()) == list(
        range(21)
    )


def test_views_have_the_shape_asked_for_and_go_with_their_labels(shards):
    loader = ShardLoader(shards, "train", 8, [8, 32])
    for step, batch in enumerate(loader.epoch(0, needs=lambda step: [[8], [8, 32]][step % 2])):
        assert {r: (v.shape, v.dtype) for r, v in batch.views.items()} == {
            r: ((8, 3, r, r), torch.uint8) for r in [[8], [8, 32]][step % 2]
        }
        strongest = batch.views[8].float().mean(dim=(2, 3)).argmax(dim=1)
        assert [shards.classes[t] for t in batch.targets] == [("red", "green", "blue")[c] for c in strongest]


def test_a_holdout_is_never_trained_on(shards):
    def seen(split, epoch):
        return {
            i for batch in ShardLoader(shards, split, 4, [8], holdout=0.25).epoch(epoch) for i in batch.indices.tolist()
        }

    held = seen("holdout", 0)
    assert len(held) == 12 and held == seen("holdout", 1) and seen("train", 0) == set(range(48)) - held


def test_a_rank_reads_its_own_share_in_long_runs(tmp_path, monkeypatch):
    foreign_shards(tmp_path, (3,), split="val")
    shards, reads, read = (
        prepare.open_data(str(foreign_shards(tmp_path, (700, 900), lambda n: hash((n, 1)) % 9))),
        [],
        reader.storage.read,
    )
    loader = ShardLoader(shards, "train", 4, [4], rank=1, world_size=4)
    monkeypatch.setattr(reader.storage, "read", lambda *where: reads.append(where[2]) or read(*where))
    assert sum(len(batch.targets) for batch in loader.epoch(0)) == 400
    assert sum(reads) == pytest.approx(sum(shard.size for shard in shards.split("train").shards) / 4, rel=0.05)
    assert len(reads) < 400 / 8


def cut(data):
    return data[: len(data) * 2 // 5]


def flipped_at(position):
    return lambda data: data[:position] + bytes([data[position] ^ 1]) + data[position + 1 or len(data) :]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("damage", [cut, flipped_at(3), flipped_at(512), flipped_at(2000), flipped_at(-1)])
def test_any_damage_is_an_error_that_names_the_shard(shards, tmp_path, damage, workers):
    copy = Path(shutil.copytree(shards.location, tmp_path / "copy"))
    shard = copy / "train-000000.tar"
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(DataError, match=r"^the shard \S+train-000000.tar is damaged[^\n]+$"):
        list(ShardLoader(copy, "train", 8, [8], workers=workers).epoch(0))


def test_a_damaged_index_or_a_newer_format_is_refused(shards, tmp_path):
    copy = Path(shutil.copytree(shards.location, tmp_path / "copy"))
    (copy / "val.index.npy").write_bytes(flipped_at(-2)((copy / "val.index.npy").read_bytes()))
    with pytest.raises(DataError, match=r"val\.index\.npy is missing or damaged"):
        ShardLoader(copy, "val", 8, [8])
    (copy / "manifest.json").write_text(json.dumps({"format": "pacfno-shards", "format_version": 99}))
    with pytest.raises(DataError, match=r"format 99.*upgrade"):
        ShardLoader(copy, "train", 8, [8])


@pytest.mark.parametrize("workers", [0, 2])
def test_nothing_grows_over_twenty_epochs(shards, workers):
    loader, me, usage = ShardLoader(shards, "train", 16, [8], workers=workers), psutil.Process(), []
    for epoch in range(20):
        next(loader.epoch(epoch)) if epoch % 2 else list(loader.epoch(epoch))
        if epoch in (3, 19):
            gc.collect()
            usage.append(np.array([me.num_fds(), len(me.children()), me.num_threads(), me.memory_info().rss >> 24]))
    assert (usage[1] - usage[0] <= [2, 0, 2, 1]).all()


@pytest.mark.parametrize(("size", "resolution"), [((500, 375), 224), ((333, 500), 32), ((20, 31), 28)])
def test_the_evaluation_view_is_torchvisions_resize_and_centre_crop(size, resolution):
    data = picture(size=size)
    expected = reference.center_crop(
        reference.resize(Image.open(io.BytesIO(data)), int(resolution / 0.875)), resolution
    )
    (view,) = evaluation_views(Picture(data), [resolution])
    assert (view.int() - reference.pil_to_tensor(expected)).abs().max() <= 1


def test_a_crop_is_the_same_at_every_resolution_and_decoding_scale():
    y, x = np.mgrid[:900, :1200]
    Image.fromarray(np.stack([x / 5, y / 4, 0 * x], axis=-1).astype(np.uint8)).save(file := io.BytesIO(), "JPEG")
    slopes = set()
    for seed in range(16):
        small, large = (training_views(Picture(file.getvalue()), [r], 224, Augmentation(), seed)[0] for r in (16, 224))
        assert (torch.nn.functional.avg_pool2d(large.float(), 14) - small).abs().max() < 5
        slopes.add(bool(large[0, 0, 0] < large[0, 0, -1]))
    assert slopes == {True, False}


def test_one_image_on_two_ranks(tmp_path):
    shards = prepare.open_data(str(class_folders(tmp_path, {"only": (9, 9, 9)}, val=1)))
    counts = [sum(len(b.targets) for b in ShardLoader(shards, "val", 8, [8], 0, r, 2).epoch(0)) for r in (0, 1)]
    assert sorted(counts) == [0, 1]


@pytest.mark.parametrize("size", [(1, 40), (3, 200), (150, 2)])
def test_a_thin_images_view_is_the_centre_of_its_enlargement(size):
    image = torch.randint(256, (3, *size), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    expected = reference.center_crop(reference.resize(image.float(), 32), 28)
    assert (centre_view(image, 28) - expected).abs().max() <= 0.6


@pytest.mark.parametrize("size", [(10000, 1), (1, 10000)])
def test_a_thin_image_takes_little_memory_in_any_view(size):
    thin, image = Picture(picture(size=size)), torch.zeros(3, *size, dtype=torch.uint8)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        views = evaluation_views(thin, [224]) + training_views(thin, [224], 224, Augmentation(), 0)
        detection_views(image, [800])
    assert [view.shape for view in views] == [(3, 224, 224)] * 2
    assert 0 < max(event.cpu_memory_usage for event in profile.function_events) < 10 << 20
