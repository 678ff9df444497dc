import hashlib
import io
import json
import os
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import webdataset
from PIL import Image, ImageOps

from data_shards import DataError, prepare, writer
from data_shards.images import Picture, storable
from data_shards.manifest import ShardSet
from data_shards.options import SourceOptions
from data_shards.reader import SplitReader
from tests.making import class_folders, picture, put


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def stored(shards, split):
    reader = SplitReader(shards, split)
    return [
        (shards.classes[s.label], bytes(s.image)) for (s,) in reader.steps([np.arange(len(reader.index))[:, None]], 1)
    ]


def test_stock_webdataset_reads_every_original_byte(shards, colours):
    urls = [shards.locate(shard.path) for shard in shards.split("train").shards]
    samples = webdataset.WebDataset(urls, shardshuffle=False).to_tuple("cls", "jpg")
    read = [(shards.classes[int(label)], image) for label, image in samples]
    assert read == stored(shards, "train") != sorted(read)
    assert sorted(read) == sorted((file.parent.name, file.read_bytes()) for file in colours.glob("train/*/*"))


def test_the_same_source_and_seed_give_the_same_bytes(shards, colours, tmp_path):
    assert contents(prepare.shard(str(colours), str(tmp_path / "a")).location) == contents(shards.location)
    assert prepare.shard(str(colours), str(tmp_path / "b"), seed=1).identity != shards.identity


def test_odd_names_survive_and_litter_is_passed_over(tmp_path):
    names = ["img.1.jpg", "img.2.jpg", "with space.JPG", "café ☂.jpeg", "deep/img.1.jpg", os.fsdecode(b"\xff.jpg")]
    for number, name in enumerate(names):
        put(tmp_path / "source/val/a b" / name, picture(seed=number))
    for litter in ("a b/._img.1.jpg", "a b/notes.txt", "a b/Thumbs.db", ".ipynb_checkpoints/x.jpg", "__MACOSX/a/x.jpg"):
        put(tmp_path / "source/val" / litter, b"junk")
    shards = prepare.shard(str(tmp_path / "source"), str(tmp_path / "out"))
    assert sorted(stored(shards, "val")) == sorted(("a b", picture(seed=number)) for number in range(len(names)))


def test_short_side_shrinks_training_images_only(colours, tmp_path):
    shards = prepare.shard(str(colours), str(tmp_path), short_side=20)
    sizes = {
        split: {Image.open(io.BytesIO(data)).size for _, data in stored(shards, split)} for split in ("train", "val")
    }
    assert sizes == {"train": {(24, 20)}, "val": {(48, 40)}}


def vast_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 12_000, 12_000, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + header + struct.pack(">I", zlib.crc32(header)) + picture(format="PNG")[33:]


def test_bad_images_are_all_named_and_skipped_only_on_request(tmp_path):
    source, out = class_folders(tmp_path / "source", train=4, val=1), str(tmp_path / "out")
    bad = {
        "empty.jpg": b"",
        "cut.jpg": picture()[:-200],
        "cut.png": picture(format="PNG")[:-900],
        "page.jpg": b"<html>",
        "vast.png": vast_png(),
    }
    for name, content in bad.items():
        put(source / "train/red" / name, content)
    with pytest.raises(DataError, match=r"(?s)--skip_bad.*vast\.png: .*128 megapixels") as refusal:
        prepare.shard(str(source), out)
    assert all(name in str(refusal.value) for name in bad) and not Path(out, "manifest.json").exists()
    shards = prepare.shard(str(source), out, skip_bad=True)
    assert {Path(name).name for name in shards.manifest.skipped} == set(bad) and len(stored(shards, "train")) == 12


def test_sharding_starts_over_once_a_bad_image_is_mended(tmp_path):
    source, out = class_folders(tmp_path / "source", train=4, val=1), str(tmp_path / "out")
    put(source / "train/red/bad.jpg", b"")
    with pytest.raises(DataError):
        prepare.shard(str(source), out)
    put(source / "train/red/bad.jpg", picture())
    assert ("red", picture()) in stored(prepare.shard(str(source), out), "train")


def test_carries_on_after_an_interruption(tmp_path, monkeypatch):
    source, out = str(class_folders(tmp_path / "source", train=50, val=2)), tmp_path / "out"

    def two_then_stop(work, jobs, description):
        yield from map(work, jobs[:2])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer, "in_parallel", two_then_stop)
        prepare.shard(source, str(out))
    put(out / f".{'0' * 32}.unfinished", b"half")
    with pytest.raises(DataError, match="unfinished"):
        prepare.open_data(str(out))
    written = (out / "train-000001.tar").stat().st_mtime_ns
    prepare.shard(source, str(out))
    assert (out / "train-000001.tar").stat().st_mtime_ns == written
    assert contents(out) == contents(prepare.shard(source, str(tmp_path / "unbroken")).location)


def test_never_overwrites_and_never_writes_into_the_source(shards, colours, tmp_path):
    before = contents(shards.location)
    put(tmp_path / "files/train-000000.tar", b"someone's")
    put(tmp_path / "folders/holiday/1.jpg", b"someone's")
    for out, words in (
        (shards.location, "never overwritten"),
        (tmp_path / "files", "never overwritten"),
        (tmp_path / "folders", "such as 'holiday'"),
        (colours / "x", "inside"),
    ):
        with pytest.raises(DataError, match=words):
            prepare.shard(str(colours), str(out), seed=3)
    assert prepare.shard(str(colours), shards.location).identity == shards.identity
    assert contents(shards.location) == before and not (colours / "x").exists()


def test_a_source_is_sharded_once_and_again_when_it_changes(colours, tmp_path):
    source, said = shutil.copytree(colours, tmp_path / "source"), []
    first, again = (prepare.open_data(str(source), said.append) for _ in range(2))
    put(source / "train/red/0.jpg", picture(seed=77))
    assert first.location == again.location and sum("Preparing" in line for line in said) == 1
    assert ("red", picture(seed=77)) in stored(prepare.open_data(str(source)), "train")


def test_each_sample_keeps_its_name_digest_and_size(shards, colours):
    rows, images = shards.sources("val"), [image for _, image in stored(shards, "val")]
    assert [(colours / name).read_bytes() for name in shards.names("val")] == images
    assert [f"{own:016x}" for own in rows["digest"]] == [hashlib.sha256(own).hexdigest()[:16] for own in images]
    assert set(rows[["width", "height"]].tolist()) == {(48, 40)} and shards.split("val").sources.long_side.median == 48


def test_the_demo_has_the_samples_that_it_always_had():
    assert prepare.open_data("demo").identity == "9591f78af2e3bcbf"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: m.update(classes=[""] * 200_001), "over the limit of 200,000"),
        (lambda m: m.update(classes=["one"]), "labels or sizes that its manifest lacks"),
        (lambda m: m["splits"]["val"]["shards"][0].update(count=10**12), "1 to 1,000,000,000 samples"),
        (lambda m: m["splits"]["val"]["shards"][0].update(count=-1), "damaged"),
        (lambda m: m.update(splits={}), "needs splits"),
        (lambda m: m.update(padding=" " * (64 << 20)), "over the limit of 64 MB"),
        (lambda m: m.update(format_version=4), "format 4.*upgrade"),
    ],
)
def test_an_absurd_manifest_is_refused(shards, tmp_path, change, words):
    file = shutil.copytree(shards.location, tmp_path / "set") / "manifest.json"
    change(manifest := json.loads(file.read_text()))
    file.write_text(json.dumps(manifest))
    with pytest.raises(DataError, match=words):
        ShardSet(file.parent).index("val")


def shown(data):
    """Through a shard, and directly as `predict` does."""
    through, direct = Picture(storable(Picture(data)).data).pixels().astype(int), Picture(data).pixels().astype(int)
    assert np.abs(through - direct).mean() < 3
    return through


def encoded(image, format, **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def test_images_become_the_picture_that_a_viewer_shows():
    upright = Image.fromarray(np.kron([[[250, 0, 0], [0, 250, 0], [0, 0, 250]]], np.ones((16, 16, 1))).astype(np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = encoded(upright.rotate(90, expand=True), "JPEG", exif=exif, quality=98, subsampling=0)
    for data in (turned, encoded(upright.convert("CMYK"), "JPEG", quality=98), encoded(upright.convert("P"), "GIF")):
        assert np.abs(shown(data) - np.array(upright)).mean() < 4
    assert np.abs(shown(encoded(Image.fromarray(np.full((8, 8), 0x4040, np.uint16)), "PNG")) - 0x40).max() <= 1
    assert shown(encoded(Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG")).min() == 255
    noisy = picture(format="PNG")
    assert np.abs(shown(noisy) - np.array(Image.open(io.BytesIO(noisy)))).max() <= 2


def test_the_awkward_files(real_data, tmp_path):
    folder = real_data / "awkward"
    pictures = {f.name: shown(f.read_bytes()) for f in folder.glob("*/*") if f.name != "LICENSE"}
    upright = np.array(ImageOps.exif_transpose(Image.open(folder / "exif/Landscape_1.jpg")))
    assert all(np.abs(pictures[f"Landscape_{n}.jpg"] - upright).mean() < 8 for n in (1, 3, 6, 7))
    assert np.abs(pictures["pil_sample_cmyk.jpg"] - pictures["pil_sample_rgb.jpg"]).mean() < 12
    assert 60 < pictures["basn0g16.png"].mean() < 200
    shards = prepare.shard(str(folder), str(tmp_path), options=SourceOptions(white_level=65535))
    assert sum(split.count for split in shards.manifest.splits.values()) == len(pictures)
