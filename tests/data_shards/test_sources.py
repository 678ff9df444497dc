import io
import json
import shutil
import unicodedata

import numpy as np
import pytest
from scipy.io import savemat

from data_shards import DataError, ShardLoader, prepare
from data_shards.options import SourceOptions
from data_shards.sources import layouts
from data_shards.sources.tree import Listing
from tests.data_shards.test_writer import stored
from tests.making import class_folders, foreign_shards, picture, put, tar_of

SYNSETS = ["n01440764", "n01751748", "n02119789"]
DEVKIT_ORDER = [SYNSETS[2], SYNSETS[0], SYNSETS[1]]
TRAIN = {f"{synset}_{n}.JPEG": (synset, picture(seed=10 * i + n)) for i, synset in enumerate(SYNSETS) for n in range(2)}
VAL = {f"ILSVRC2012_val_{n:08d}.JPEG": (SYNSETS[c], picture(seed=100 + n)) for n, c in enumerate([1, 2, 1], 1)}


def read(root, layout=None):
    with Listing(str(root)).opened() as tree:
        return layouts.read(*layouts.recognise(tree, layout), SourceOptions())


def labels(root):
    source = read(root)
    return {
        split: [(item.name.rpartition("/")[2], source.classes[item.label]) for item in items]
        for split, items in source.splits.items()
    }


def mat(**variables):
    savemat(file := io.BytesIO(), variables)
    return file.getvalue()


def records(fields, rows):
    return np.array(rows, dtype=[(field, object) for field in fields])


def devkit(root):
    synsets = [(number, synset, 0) for number, synset in enumerate(DEVKIT_ORDER, 1)] + [(4, "n00001740", 3)]
    files = {
        "meta.mat": mat(synsets=records(["ILSVRC2012_ID", "WNID", "num_children"], synsets)),
        "ILSVRC2012_validation_ground_truth.txt": b"".join(
            b"%d\n" % (DEVKIT_ORDER.index(s) + 1) for s, _ in VAL.values()
        ),
    }
    put(
        root / "ILSVRC2012_devkit_t12.tar.gz",
        tar_of({f"ILSVRC2012_devkit_t12/data/{k}": v for k, v in files.items()}, "w:gz"),
    )


def official_tars(root):
    inner = {f"{s}.tar": tar_of({name: data for name, (own, data) in TRAIN.items() if own == s}) for s in SYNSETS}
    put(root / "ILSVRC2012_img_train.tar", tar_of(inner))
    put(root / "ILSVRC2012_img_val.tar", tar_of({name: data for name, (_, data) in reversed(VAL.items())}))
    devkit(root)


def unpacked(root, flat):
    for split, images in (("train", TRAIN), ("val", VAL)):
        for name, (synset, data) in images.items():
            put(root / split / ("" if flat and split == "val" else synset) / name, data)


def kaggle(root):
    unpacked(root / "ILSVRC/Data/CLS-LOC", flat=True)
    put(root / "ILSVRC/Data/CLS-LOC/test/ILSVRC2012_test_00000001.JPEG", picture())
    put(root / "LOC_synset_mapping.txt", "".join(f"{synset} a name, another\n" for synset in SYNSETS))
    rows = "".join(f"{name[:-5]},{synset} 1 2 3 4 \n" for name, (synset, _) in VAL.items())
    put(root / "LOC_val_solution.csv", "ImageId,PredictionString\n" + rows)


IMAGENETS = {
    "tars": official_tars,
    "kaggle": kaggle,
    "folders": lambda root: unpacked(root, flat=False),
    "flat with devkit": lambda root: (unpacked(root, flat=True), devkit(root)),
    "one folder down": lambda root: kaggle(root / "imagenet-object-localization-challenge"),
}


@pytest.mark.parametrize("layout", IMAGENETS)
def test_every_imagenet_layout_gives_the_same_labels(layout, tmp_path):
    IMAGENETS[layout](tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    shards = prepare.open_data(str(tmp_path))
    assert shards.classes == tuple(SYNSETS)
    assert sorted(stored(shards, "train")) == sorted(TRAIN.values())
    assert sorted(stored(shards, "val")) == sorted(VAL.values())
    assert {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()} == before


@pytest.mark.parametrize("length", [512, 1536, 5000, 11_000])
def test_a_cut_download_is_refused(tmp_path, length):
    official_tars(tmp_path)
    tar = tmp_path / "ILSVRC2012_img_train.tar"
    tar.write_bytes(tar.read_bytes()[:length])
    with pytest.raises(DataError, match=r"img_train\.tar is cut short"):
        read(tmp_path)


def test_a_flat_validation_folder_is_refused_with_the_file_that_it_needs(tmp_path):
    unpacked(tmp_path, flat=True)
    with pytest.raises(DataError, match=r"LOC_val_solution\.csv or ILSVRC2012_devkit"):
        read(tmp_path)


def test_classes_are_matched_by_name_across_splits(tmp_path):
    class_folders(tmp_path, dict.fromkeys(["ant", "bee", "crème"], (9, 9, 9)), train=1)
    class_folders(tmp_path, {unicodedata.normalize("NFD", "crème"): (9, 9, 9)}, val=1)
    assert [item.label for item in read(tmp_path).splits["val"]] == [2]
    class_folders(tmp_path, {"Bee": (9, 9, 9)}, val=1)
    with pytest.raises(DataError, match="'Bee' only in val"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "words"), [("absent", "does not exist"), ("empty", "no images"), ("set.7z", "unpack")]
)
def test_what_is_no_data_set_is_named(tmp_path, name, words):
    (tmp_path / "empty").mkdir()
    put(tmp_path / "set.7z", b"7z")
    with pytest.raises(DataError, match=words):
        prepare.open_data(str(tmp_path / name))


TEXT_LAYOUTS = {
    "pets": (
        {"annotations/trainval.txt": "pug_1 2 2 1\nBengal_7 1 1 1\n", "annotations/test.txt": "pug_20 2 2 1\n"},
        {
            "train": [("images/pug_1.jpg", "pug"), ("images/Bengal_7.jpg", "Bengal")],
            "val": [("images/pug_20.jpg", "pug")],
        },
    ),
    "food": (
        {"meta/train.txt": "pho/12\nramen/5\n", "meta/test.txt": "ramen/9\n"},
        {
            "train": [("images/pho/12.jpg", "pho"), ("images/ramen/5.jpg", "ramen")],
            "val": [("images/ramen/9.jpg", "ramen")],
        },
    ),
    "aircraft": (
        {
            "data/images_variant_train.txt": "0034309 DC-8\n1025794 F/A-18\n0000002 Model B200\n",
            "data/images_variant_test.txt": "0000001 Model B200\n",
        },
        {
            "train": [
                ("data/images/0034309.jpg", "DC-8"),
                ("data/images/1025794.jpg", "F/A-18"),
                ("data/images/0000002.jpg", "Model B200"),
            ],
            "val": [("data/images/0000001.jpg", "Model B200")],
        },
    ),
}
SAVED = {
    "as published": lambda text: text.encode(),
    "on Windows": lambda text: ("\n" + text + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "by a spreadsheet": lambda text: (text.replace(" ", "\t") + "\t\t\n").encode(),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("layout", TEXT_LAYOUTS)
def test_label_files_however_they_were_saved(tmp_path, layout, saved):
    files, expected = TEXT_LAYOUTS[layout]
    for name, text in files.items():
        put(tmp_path / name, SAVED[saved](text))
    for name, _ in (pair for pairs in expected.values() for pair in pairs):
        put(tmp_path / name, picture())
    assert labels(tmp_path) == {
        split: [(name.rpartition("/")[2], c) for name, c in pairs] for split, pairs in expected.items()
    }


@pytest.mark.parametrize(
    ("content", "words"), [("pho/1".encode("utf-16"), "not UTF-8"), (b"pho/1\nwhat is this", "line 2 of")]
)
def test_a_label_file_that_cannot_be_read_says_why(tmp_path, content, words):
    put(tmp_path / "meta/train.txt", content)
    with pytest.raises(DataError, match=words):
        read(tmp_path)


def test_two_fitting_layouts_ask_for_a_choice(tmp_path):
    for name in ("meta/train.txt", "setid.mat"):
        put(tmp_path / name, b"")
    with pytest.raises(DataError, match=r"flowers and food.*--layout"):
        read(tmp_path)
    with pytest.raises(DataError, match=r"meta/test\.txt, which is missing"):
        read(tmp_path, "food")


def test_flowers_from_the_real_label_files(real_data, tmp_path):
    for file in (real_data / "labels-only/flowers-102").iterdir():
        shutil.copyfile(file, tmp_path / file.name)
    with pytest.raises(DataError, match="none of the images"):
        read(tmp_path)
    for number in (6765, 6734):
        put(tmp_path / f"jpg/image_{number:05d}.jpg", picture())
    found = labels(tmp_path)
    assert (len(found["train"]), len(found["val"]), len({name for _, name in found["train"]})) == (1020, 6149, 102)
    assert found["train"][0] == ("image_06765.jpg", "flower 001")


def test_cars_from_the_real_label_files(real_data, tmp_path):
    for file in (real_data / "labels-only/stanford_cars/devkit").iterdir():
        put(tmp_path / "devkit" / file.name, file.read_bytes())
    with pytest.raises(DataError, match=r"put cars_test_annos_withlabels\.mat"):
        read(tmp_path)
    put(
        tmp_path / "cars_test_annos_withlabels.mat",
        mat(annotations=records(["class", "fname"], [(1, "00001.jpg"), (196, "00002.jpg")])),
    )
    for folder in ("cars_train", "cars_test"):
        put(tmp_path / folder / "00001.jpg", picture())
    found = labels(tmp_path)
    assert len(found["train"]) == 8144 and found["train"][0] == ("00001.jpg", "Audi TTS Coupe 2012")
    assert [name for _, name in found["val"]] == ["AM General Hummer SUV 2000", "smart fortwo Convertible 2012"]


@pytest.mark.parametrize(
    ("name", "classes", "counts"), [("pets", 3, (36, 37)), ("food-101", 3, (30, 15)), ("imagenet-val", 1000, (400,))]
)
def test_real_downloads(real_data, name, classes, counts):
    shards = prepare.open_data(str(real_data / name))
    assert (len(shards.classes), tuple(split.count for split in shards.manifest.splits.values())) == (classes, counts)
    if name == "imagenet-val":
        first = (real_data / name / "ILSVRC/Data/CLS-LOC/val/ILSVRC2012_val_00000001.JPEG").read_bytes()
        assert (shards.classes[65], first) in stored(shards, "val")


def test_others_shards_by_brace_pattern_with_a_holdout_and_class_names(tmp_path):
    put(foreign_shards(tmp_path, (10, 20, 5)) / "classes.txt", "ant\r\nbee\r\ncow\r\n")
    shards = prepare.open_data(str(tmp_path / "set-train-{000..001}.tar"))
    expected = [(("ant", "bee", "cow")[n % 3], picture(seed=n, size=(12, 10))) for n in range(30)]
    assert sorted(stored(shards, "train") + stored(shards, "val")) == sorted(expected)
    assert not set(stored(shards, "train")) & set(stored(shards, "val"))


def test_timms_imagenet_shards_get_synsets_and_any_image_format(tmp_path):
    files = {"a/x.png": picture((200, 0, 0), format="PNG"), "a/x.json": json.dumps({"label": 65}).encode()}
    put(tmp_path / "imagenet1k-validation-00.tar", tar_of(files))
    shards = prepare.open_data(str(tmp_path), options=SourceOptions(classes="imagenet"))
    (batch,) = ShardLoader(shards, "val", 4, [8]).epoch(0)
    assert shards.classes[batch.targets[0]] == "n01751748" and batch.views[8][0, 0].min() > 150


@pytest.mark.parametrize(("label", "shuffled"), [(lambda n: n // 20, False), (lambda n: hash((n, 0)) % 3, True)])
def test_class_sorted_shards_are_noticed(tmp_path, label, shuffled):
    assert prepare.open_data(str(foreign_shards(tmp_path, (60,), label))).split("train").shuffled == shuffled
