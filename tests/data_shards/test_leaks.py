import random
import shutil
from pathlib import Path

import pytest
import webdataset

from data_shards import DataError, copies, prepare, survey
from tests.data_shards.downloads import download, sharded
from tests.data_shards.test_writer import stored
from tests.making import picture, put


def test_growing_shrinking_and_renaming_a_folder_never_moves_an_image_across(tmp_path):
    draw, sides, files = random.Random(0), {"train": set(), "val": set()}, []
    for round in range(12):
        for n in range(draw.randint(1, 3 if round < 3 else 25)):
            files.append(
                put(tmp_path / draw.choice("abc") / f"{round}-{n}.jpg", picture(seed=100 * round + n, size=(8, 8)))
            )
        draw.shuffle(files)
        for _ in range(len(files) // 5):
            files.pop().unlink()
        for at in range(len(files) // 3):  # to another name, and perhaps another class
            files[at] = files[at].rename(put(tmp_path / draw.choice("abc") / f"{draw.random()}.jpg", b""))
        shards = sharded(tmp_path)
        found = {split: {image for _, image in stored(shards, split)} for split in shards.manifest.splits}
        assert set().union(*found.values()) == {file.read_bytes() for file in files}
        for split, images in found.items():
            sides[split] |= images
    assert not sides["train"] & sides["val"] and 0.1 < len(sides["val"]) / len(sides["train"] | sides["val"]) < 0.3


def test_the_seed_decides_what_is_held_out(tmp_path):
    root = download(tmp_path / "source", " ".join(f"{'ab'[n % 2]}/{n}.jpg" for n in range(60)))
    first, second = (set(prepare.shard(str(root), f"{tmp_path}/{seed}", seed=seed).names("val")) for seed in (0, 1))
    assert first and second and first != second


@pytest.mark.parametrize("repeated", range(4))
def test_a_few_training_images_leave_validation_and_are_named(tmp_path, repeated):
    root = download(tmp_path, "train/a/0.jpg train/b/0.jpg " + " ".join(f"val/a/{n}.jpg" for n in range(4)))
    shutil.copy(root / "train/b/0.jpg", root / f"val/a/{repeated}.jpg")
    shards = prepare.open_data(str(root), (said := []).append)
    assert f"  Left out: val/a/{repeated}.jpg, which repeats the training image train/b/0.jpg" in said
    kept = [(root / name).read_bytes() for name in shards.names("val")]
    in_tar = webdataset.WebDataset(shards.locate("val-000000.tar"), shardshuffle=False)
    assert [image for _, image in stored(shards, "val")] == kept == [sample["jpg"] for sample in in_tar]
    assert survey.verify(shards) == 5


def test_a_validation_split_that_copies_training_is_refused(tmp_path):
    root = download(tmp_path / "source", "train/a/0.jpg train/b/0.jpg")
    shutil.copytree(root / "train", root / "val")
    with pytest.raises(DataError, match="2 of the 2 val images are training images too"):
        prepare.shard(str(root), f"{tmp_path}/out")
    assert not list(tmp_path.glob("out/*.tar"))


def test_copies_of_a_changed_source_go_unless_a_run_holds_them(tmp_path):
    root, namesake = (download(tmp_path / own / "photos", "val/a/0.jpg") for own in "xy")
    other, made, said = prepare.open_data(str(namesake)), [], []

    def changed():
        made.append(prepare.open_data(str(download(root, f"val/a/{len(made)}.jpg")), said.append))
        return [Path(own.location).exists() for own in made]

    def interrupted(copy, holder):
        with pytest.raises(KeyboardInterrupt), copies.held(copy, str(put(holder, "{}"))):
            raise KeyboardInterrupt

    changed()
    interrupted(made[0], first := tmp_path / "first/identity.json")
    assert changed() == [True, True] and f"to finish {first.parent}" in said[-1]
    interrupted(made[1], second := tmp_path / "second/identity.json")
    with copies.held(made[0], str(first)):
        assert changed() == [True, True, True]
    second.unlink()
    assert changed() == [False, False, False, True] and survey.verify(other) == 1
