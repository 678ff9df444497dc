"""What training, evaluation and prediction make of a user's own data."""

import hashlib
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pacfno
from cluster.errors import RunError
from data_shards import ShardLoader, prepare, storage
from data_shards.manifest import ShardSet
from data_shards.selection import Selection
from tests.data_shards.downloads import download
from tests.making import TINY, tiny_run

QUICK = {"stage2.epochs": 0}


@pytest.fixture(autouse=True)
def without_reports(monkeypatch):
    """Drawing them takes most of the time."""
    monkeypatch.setattr("cluster.training.report.write_report", lambda *arguments: "")
    monkeypatch.setattr("cluster.evaluation.evaluating.write_report", lambda *arguments: [])


def train(data, out=None, **options):
    return pacfno.train("demo", data=data, out=out, workers=1, **TINY | QUICK | options)


def scored(models, data, **options):
    results = pacfno.evaluate(models, data=data, resolutions=[32], **options).results
    return results["rows"][0]["count"], results["data"]["trained_images"]


def photos(root, numbers):
    return download(root, " ".join(f"{('blue', 'green', 'red')[n % 3]}/{n}.jpg" for n in numbers))


def test_a_run_is_never_scored_on_what_it_trained_on_and_an_unseen_set_is_scored_whole(tmp_path):
    root, other = photos(tmp_path / "photos", range(40)), photos(tmp_path / "other", range(30))
    count = prepare.open_data(str(root)).split("train").count
    first = train(root, tmp_path / "first")
    photos(root, [40, 41])
    (root / "red/2.jpg").rename(root / "blue/moved.jpg")
    alone = shutil.copy(Path(first.folder, "model.safetensors"), tmp_path / "alone.safetensors")
    assert scored(first, root) == scored(alone, root) == scored(pacfno.load(first), root) == (42 - count, count)
    assert scored(first, other) == (30, 0)
    second = train(other, tmp_path / "second", **{"model.pretrained": first.folder})
    assert scored(second, root) == (42 - count, count) and scored([first, second], other) == scored(second, other)
    with pytest.raises(RunError, match=r"all \d+ images of .* were used in training"):
        names = list(prepare.open_data(str(other)).names("train"))
        scored(second, download(tmp_path / "seen", files={name: (other / name).read_bytes() for name in names}))


def test_the_test_split_is_scored_on_request(shards, tmp_path):
    run = tiny_run(shards, tmp_path / "run", **QUICK).folder.location
    root = photos(
        photos(photos(tmp_path / "set/train", range(3)).parent / "val", range(4)).parent / "test", range(5)
    ).parent
    assert (scored(run, root), scored(run, root, split="test")) == ((4, 0), (5, 0))
    shutil.rmtree(root / "val")
    assert scored(run, root) == scored(run, root, split="test") == (5, 0)
    with pytest.raises(RunError, match="no test split with labels"):
        scored(run, root / "train", split="test")


def test_a_selection_streams_its_own_samples(shards):
    kept = {split: np.arange(shards.split(split).count) % 5 == 1 for split in ("train", "val")}
    selection = Selection(shards, "val", kept)
    (batch,) = ShardLoader(selection, "val", 99, [8]).epoch()
    classes = [name.split("/")[1] for split in kept for name in list(shards.names(split))[1::5]]
    assert [shards.classes[label] for label in batch.targets] == classes
    assert [name.split("/")[1] for name in selection.names("val")] == classes
    assert batch.views[8].float().mean(dim=(2, 3)).argmax(dim=1).tolist() == [
        ("red", "green", "blue").index(c) for c in classes
    ]


def test_source_options_reach_training_and_the_white_level_reaches_prediction(tmp_path):
    root, grey = tmp_path / "scans", np.random.default_rng(0).integers(0, 256, (30, 16, 16))
    root.mkdir()
    for n, values in enumerate(grey):
        Image.fromarray(values.astype("uint16") * 16).save(root / f"{n}.tif")
    download(root, files={"scans.csv": "file,age,ill\n" + "".join(f"{n}.tif,{n % 7},{n % 2}\n" for n in range(30))})
    names = download(tmp_path, files={"names.txt": "well\nill\n"}) / "names.txt"
    reading = {"label_column": "ill", "classes": names}
    run = train(root, tmp_path / "run", white_level=255 * 16, **reading)
    deep, plain = pacfno.predict(run, [root / "0.tif", Image.fromarray(grey[0].astype("uint8"))])
    assert deep["predictions"] == plain["predictions"] and pacfno.load(run).classes == ("well", "ill")
    assert sum(scored(run, root, **reading)) == 30
    model = pacfno.load(run)
    model.white_level = None
    assert "--white_level" in pacfno.predict(model, root / "0.tif")[0]["error"]
    assert (
        pacfno.predict(model, root / "0.tif", white_level=255 * 16)[0]["predictions"][0]["name"]
        == deep["predictions"][0]["name"]
    )


def test_a_set_too_small_to_hold_out_by_content_still_trains(tmp_path, monkeypatch):
    monkeypatch.undo()  # the report has no validation images to show
    shards = prepare.open_data(str(root := photos(tmp_path / "photos", range(15))))
    for name in shards.names("val"):
        (root / name).unlink()
    assert train(root).results["data"]["split"] == "holdout"


@pytest.fixture
def earlier_run(tmp_path):
    """A folder of 30 images, the copy of it that 0.2.1 cached, and a run on that copy, which trained on 24."""
    shutil.unpack_archive(Path(__file__).parents[1] / "formats/v1-folder.zip", tmp_path)
    root, files = tmp_path / "photos", hashlib.sha256()
    for file in sorted(root.glob("*/*")):
        files.update(f"{file}\0{file.stat().st_size}\0{file.stat().st_mtime_ns}\0".encode())
    origin = hashlib.sha256(repr((1, files.hexdigest(), None, 0, None)).encode()).hexdigest()
    copy = shutil.copytree(tmp_path / "copy", storage.home("shards", f"photos-{origin[:12]}"))
    Path(copy, "origin.txt").write_text(origin)
    yield root, copy, tiny_run(ShardSet(copy), tmp_path / "run", data=str(root), **QUICK).folder.location
    shutil.rmtree(copy, ignore_errors=True)


def test_an_earlier_releases_run_keeps_its_copy_and_a_new_run_reads_the_source_anew(earlier_run, tmp_path):
    root, copy, run = earlier_run
    Path(run, "model.safetensors").unlink()
    assert train(root, run).results["data"]["identity"] == ShardSet(copy).identity
    assert train(root, tmp_path / "new").results["data"]["identity"] != ShardSet(copy).identity


def test_an_earlier_releases_run_is_not_scored_on_what_it_trained_on(earlier_run):
    root, copy, run = earlier_run
    by_copy = pacfno.evaluate(run, data=root, resolutions=[32]).results["data"]
    shutil.move(copy, f"{root}-copy")
    by_rule = pacfno.evaluate(run, data=root, resolutions=[32]).results["data"]
    assert by_copy == by_rule and by_rule["trained_images"] == 24
    photos(root, [40])
    os.utime(Path(run, "model.safetensors"), (0, 0))
    with pytest.raises(RunError, match="has changed since"):
        scored(run, root)
    shutil.move(f"{root}-copy", copy)
    assert scored(run, root) == (7, 24)
