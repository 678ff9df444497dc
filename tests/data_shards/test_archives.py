import io
import json
import shutil
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_shards import DataError, prepare, storage
from tests.data_shards.downloads import download, labels, sharded, summary
from tests.data_shards.test_writer import stored
from tests.making import picture, put, scenes, tar_of

TABLES = {"train.csv": "id,label\n1,a\n2,b\n", "val.csv": "id,label\n3,b\n"}


@pytest.mark.parametrize("format", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_an_archive_gives_what_its_folder_does(tmp_path, format):
    root = download(tmp_path / "set", "images/1.jpg images/2.png images/3.jpg __MACOSX/images/._1.jpg", TABLES)
    archive = shutil.make_archive(tmp_path / "packed/photos", format, root)
    assert sharded(archive).identity == sharded(tmp_path / "packed").identity == sharded(root).identity
    assert labels(sharded(archive)) == labels(sharded(root))


def test_archives_within_an_archive_and_beside_their_labels(tmp_path):
    download(tmp_path / "parts", "train/1.jpg train/2.jpg val/3.jpg")
    for split, format in (("train", "zip"), ("val", "gztar")):
        shutil.make_archive(tmp_path / "set" / split, format, tmp_path / "parts", split)
    outer = shutil.make_archive(tmp_path / "all", "zip", download(tmp_path / "set", files=TABLES))
    assert summary(sharded(tmp_path / "set")) == summary(sharded(outer)) == "train: a b; val: b"


def test_an_archive_beside_its_unpacked_content_is_only_named(tmp_path):
    root = download(tmp_path / "set", "a/1.jpg b/1.jpg")
    shutil.move(shutil.make_archive(tmp_path / "archive", "zip", root), root)
    assert (summary(shards := sharded(root)), shards.manifest.unused) == ("all: a b", ("archive.zip",))


def test_boxes_in_a_zip(tmp_path):
    archive = shutil.make_archive(tmp_path / "coco", "zip", root := scenes(tmp_path / "set", train=4, val=2))
    assert prepare.data_kind(archive) == "boxes" and sharded(archive).identity == sharded(root).identity


def zip_of(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "make", "words"),
    [
        ("cut.zip", lambda: zip_of({"a/1.jpg": picture()})[:-30], "cut short"),
        ("cut.tar.gz", lambda: tar_of({"a/1.jpg": picture()}, "w:gz")[:-300], "cut short"),
        ("flipped.zip", lambda: (whole := zip_of({"a/1.jpg": picture()}))[:700] + bytes(9) + whole[709:], "damaged"),
        ("vast.zip", lambda: zip_of({"a/1.jpg": bytes(65 << 20)}), "over 200 times its size"),
        ("vast.tgz", lambda: tar_of({"a/1.jpg": bytes(65 << 20)}, "w:gz"), "over 200 times its size"),
        ("set.rar", lambda: b"Rar!", "unpack it"),
        ("train.parquet", lambda: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ],
)
def test_an_unusable_archive_says_why(tmp_path, name, make, words):
    with pytest.raises(DataError, match=words):
        sharded(put(tmp_path / name, make()))


def parquet(path, first, labels, names=("red", "blue"), rows_a_group=3, **more):
    features = {"img": {"_type": "Image"}} | {key: {"_type": "ClassLabel", "names": names} for key in labels}
    count = len(next(iter(labels.values())))
    images = [{"bytes": picture(seed=n, size=(8, 8)), "path": f"{n}.jpg"} for n in range(first, first + count)]
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    table = pa.table({"img": images, **labels, **more}, metadata=metadata)
    pq.write_table(table, put(path, b""), row_group_size=rows_a_group)
    return path


@pytest.mark.parametrize("rows_a_group", [7, 1000])
def test_parquet_gives_each_image_its_label_and_the_schemas_names(tmp_path, rows_a_group):
    parquet(
        tmp_path / "data/train-00000-of-00001.parquet", 0, {"label": [0] * 100 + [1] * 100}, rows_a_group=rows_a_group
    )
    parquet(tmp_path / "data/validation-00000-of-00001.parquet", 200, {"label": [1]})
    parquet(tmp_path / "data/test-00000-of-00001.parquet", 300, {"label": [-1, -1]})
    parquet(tmp_path / "data/extra-00000-of-00001.parquet", 400, {"label": [0]})
    shards = sharded(tmp_path)
    assert stored(shards, "train") == [(("red", "blue")[n // 100], picture(seed=n, size=(8, 8))) for n in range(200)]
    assert labels(shards)["val"] == {"data/validation-00000-of-00001.parquet:0:200.jpg": "blue"}
    assert shards.manifest.unused == (
        "data/test-00000-of-00001.parquet, 2 unlabelled images",
        "data/extra-00000-of-00001.parquet",
    )
    assert not shards.split("train").shuffled


def test_parquet_with_doubts_or_without_names(tmp_path):
    two = parquet(tmp_path / "two/val.parquet", 0, {"fine_label": [0, 1, 1], "coarse_label": [1, 1, 0]})
    with pytest.raises(DataError, match="--label_column one of fine_label, coarse_label"):
        sharded(two)
    assert summary(sharded(two, label_column="fine_label")) == "val: blue blue red"
    plain = parquet(tmp_path / "all.parquet", 0, {"breed": ["a", "b", "a"]}, None, split=["train", "train", "test"])
    assert summary(sharded(plain)) == "train: a b; val: a"
    with pytest.raises(DataError, match="over the limit of 200,000 classes"):
        sharded(parquet(tmp_path / "vast.parquet", 0, {"label": [0, 2 * 10**9]}, None))
    with pytest.raises(DataError, match="several folders"):
        sharded(tmp_path)


def test_parquet_a_zip_and_folders_on_s3(tmp_path, bucket):
    parquet(tmp_path / "hub/data/train-0.parquet", 0, {"label": [0, 1] * 5})
    shutil.make_archive(tmp_path / "photos", "zip", download(tmp_path / "plain", "1.jpg 2.jpg 3.jpg", TABLES))
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        storage.write(f"{bucket}/{file.relative_to(tmp_path)}", file.read_bytes())
    for name in ("hub", "photos.zip", "plain"):
        assert prepare.open_data(f"{bucket}/{name}").identity == sharded(tmp_path / name).identity


def samples(count, key=str, label=lambda n: n % 2, first=0):
    return [
        file
        for n in range(count)
        for file in ((f"{key(n)}.cls", b"%d" % label(n)), (f"{key(n)}.jpg", picture(seed=first + n, size=(8, 8))))
    ]


class Repeating(list):
    def items(self):
        return self


@pytest.mark.parametrize(
    ("name", "files", "words"),
    [
        ("train-0.tar.gz", samples(4), "gunzip them"),
        ("train-0.tar", sorted(samples(4), key=lambda file: file[0].endswith("cls")), "not together"),
        ("train-0.tar", sorted(samples(80), key=lambda file: file[0].endswith("cls")), "together"),
        ("train-0.tar", samples(4, key=lambda n: f"cat.{n}"), "first dot"),
        ("train-0.tar", samples(4, key=lambda n: n // 2), r"tar:0 is the key of more than one"),
        ("train-0.tar", samples(2, label=lambda n: 2 * 10**9), "over the limit of 200,000 classes"),
        ("train-0.tar", [*samples(2), ("x.jpg", picture())], r"train-0\.tar:x has no label"),
    ],
)
def test_faults_in_others_shards_are_named(tmp_path, name, files, words):
    put(tmp_path / name, tar_of(Repeating(files), "w:gz" if name.endswith("gz") else "w"))
    with pytest.raises(DataError, match=words):
        sharded(tmp_path)


def test_others_unlabelled_test_shards_are_named_and_no_class_name_is_guessed(tmp_path):
    root = tmp_path / "imagenet-1k"
    put(root / "imagenet1k-train-0.tar", tar_of(dict(samples(4))))
    put(root / "imagenet1k-test-0.tar", tar_of(dict(samples(2, label=lambda n: -1, first=9))))
    shards = sharded(root)
    assert (summary(shards), shards.manifest.unused) == (
        "all: 0 0 1 1",
        ("imagenet1k-test-0.tar, 2 unlabelled images",),
    )
