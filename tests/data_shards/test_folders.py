import cProfile
import pstats

import pytest
from braceexpand import braceexpand

from data_shards import DataError, prepare
from data_shards.options import SourceOptions
from data_shards.sources import layouts
from data_shards.sources.archives import File
from data_shards.sources.source import Source
from data_shards.sources.tree import Tree
from tests.data_shards.downloads import download, labels, sharded, summary
from tests.making import put

BOTH, THREE = "train: a b; val: a b", "train: a b; val: a b; test: a b"


def folders(root, patterns, files=None):
    return download(root, " ".join(f"{own}/1.jpg" for one in patterns.split() for own in braceexpand(one)), files)


@pytest.mark.parametrize(
    ("patterns", "expected", "unused"),
    [
        ("{Train,VALIDATION}/{a,b}", BOTH, ""),
        ("{train,dev,test}/{a,b}", THREE, ""),
        ("val/{a,b}", "val: a b", ""),
        ("{TrainingSet,testdata}/{a,b}", BOTH, ""),
        ("{train2017,val2017}/{a,b}", BOTH, ""),
        ("{training_set/training_set,test_set/test_set}/{a,b}", BOTH, ""),
        ("{seg_train/seg_train,seg_test/seg_test}/{a,b} seg_pred/seg_pred", BOTH, "seg_pred/, 1 unlabelled image"),
        ("x/y/{train,valid,test}/images/{a,b}", THREE, ""),
        ("my_test_photos/{train,val}/{a,b}", BOTH, ""),
        ("train_test_split/{train,test}/{a,b}", BOTH, ""),
        ("data/{train,val}/{a,b} docs", BOTH, "docs/, 1 unlabelled image"),
        ("{,copy/}{train,val}/{a,b}", BOTH, "copy/, 4 images in 4 folders"),
        ("{a,b}/{train,val,test}", THREE, ""),
        ("set/{a,b}/{Training,Testing}", BOTH, ""),
        ("{car,train}/{train,test}", "train: car train; val: car train", ""),
        ("{car,train,truck}", "all: car train truck", ""),
        ("{bullet+train,car,test+tube}/images", "all: bullet train car test tube", ""),
        ("{valid,invalid}", "all: invalid valid", ""),
        ("train/{a,b} test", "all: a b", "test/, 1 unlabelled image"),
        ("train/{a,b} test1/unknown", "all: a b", "test1/, 1 unlabelled image"),
        ("train/{a,b} test/a", "train: a b; val: a", ""),
        ("train/{a,b}/images val/a/images", "train: a b; val: a", ""),
    ],
)
def test_splits_as_people_name_them(tmp_path, patterns, expected, unused):
    shards = sharded(folders(tmp_path, patterns))
    assert (summary(shards), "; ".join(shards.manifest.unused)) == (expected, unused)


@pytest.mark.parametrize(
    ("patterns", "files", "words"),
    [
        ("train/{a,b} val/{a,bs}", {}, "'bs' only in val, and 'b' only in train"),
        ("train/{a,b} val/{a,b} test/{a,c}", {}, "'c' only in test"),
        ("train/{a,b} val/images", {}, "no class folder"),
        ("{train_images,test_images}", {}, "no class folder"),
        ("{images,masks}", {}, "named like parts of a data set: images"),
        ("{images,masks}/{train,val}", {}, "named like parts of a data set: images"),
        ("{cats,dogs,test}", {}, "named like parts of a data set: test"),
        ("{small,large}/{train,val}/{a,b}", {}, "several data sets"),
        ("{train,val,valid}/{a,b}", {}, "name the val split"),
        ("{car,train,truck}/{old,new}", {}, "may be a split, or a class"),
        ("{a,b}/{train,val} c", {}, "c has no split folders"),
        ("{train,valid}/images", {"train/labels/1.txt": "0 0.5 0.5 0.25 1\n"}, "YOLO"),
        ("{lernen,pruefen}/{a,b}", {}, "may be splits"),
        ("photos", {"labels.xlsx": ""}, r"do not look like classes.*since labels\.xlsx is not read"),
        ("JPEGImages", {"Annotations/1.xml": "<annotation><bndbox>"}, "Pascal VOC"),
    ],
)
def test_what_cannot_be_right_is_refused_in_one_line(tmp_path, patterns, files, words):
    with pytest.raises(DataError, match=words) as refusal:
        sharded(folders(tmp_path, patterns, files))
    assert "\n" not in str(refusal.value)


def test_the_layout_can_be_insisted_on(tmp_path):
    root = folders(tmp_path, "{a,b}", {"a/1.txt": "0 0.5 0.5 0.25 1\n"})
    assert summary(sharded(root, "folders")) == "all: a b"


def test_a_new_layout_is_one_line_and_is_checked_like_the_rest(tmp_path, monkeypatch):
    def read(tree, options):
        items = [tree.item(path, int(path.startswith("dog."))) for path in tree.images if path.count(".") == 2]
        return Source(("cat", "dog"), {"train": items})

    monkeypatch.setitem(layouts.LAYOUTS, "prefixes", layouts.Layout(read, lambda tree: "cat.0.jpg" in tree))
    shards = sharded(download(tmp_path, "cat.0.jpg dog.0.jpg banner.jpg"))
    assert (summary(shards), shards.manifest.layout) == ("all: cat dog", "prefixes")
    assert "banner.jpg" in shards.manifest.unused[0]


def test_the_account_names_all_that_was_not_read(tmp_path):
    root = folders(tmp_path, "{train,val}/{a,b} extra", {"notes.csv": "x,y\n", "README.md": "", "train/c/1.mp4": ""})
    for _ in ("made", "found again"):
        prepare.open_data(str(root), (said := []).append)
        assert said[-6:] == [
            f"{root}: layout folders; 2 classes: a, b",
            "  Not used: extra/, 1 unlabelled image",
            "  Not used: train/c/1.mp4",
            "  Not used: notes.csv",
            "  train: 2 images, short side 8 px",
            "  val: 2 images, short side 8 px",
        ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("names.txt", "ant\nbee\ncow\n"),
        ("names.csv", "id,name\n2,cow\n0,ant\n1,bee\n"),
        ("names.json", '{"0": "ant", "1": "bee", "2": "cow"}'),
    ],
)
def test_numbered_classes_get_names(tmp_path, name, content):
    shards = sharded(folders(tmp_path / "source", "val/{0,2}"), classes=str(put(tmp_path / name, content)))
    assert (shards.classes, labels(shards)) == (
        ("ant", "bee", "cow"),
        {"val": {"val/0/1.jpg": "ant", "val/2/1.jpg": "cow"}},
    )


@pytest.mark.parametrize("content", ["name\nant\nbee\n", "ant\n", "ant\nant\n"])
def test_names_that_do_not_fit_the_labels_are_refused(tmp_path, content):
    with pytest.raises(DataError, match=r"names\.txt"):
        sharded(folders(tmp_path / "source", "{0,1}"), classes=str(put(tmp_path / "names.txt", content)))


def test_imagenets_names_for_its_numbered_and_its_named_relatives(tmp_path):
    v2 = sharded(folders(tmp_path / "v2", "imagenetv2-matched-frequency-format-val/{0,10,9,65}"), classes="imagenet")
    assert len(v2.classes) == 1000 and summary(v2) == "all: n01440764 n01518878 n01530575 n01751748"
    r = sharded(folders(tmp_path / "r", "imagenet-r/{n01443537,n01484850}"), classes="imagenet")
    assert r.classes == ("n01443537", "n01484850")


def test_unlabelled_images_are_taken_on_request(tmp_path):
    root = download(tmp_path, "1.jpg more/2.png")
    shards = prepare.open_data(str(root), unlabelled=True)
    assert (shards.classes, list(shards.manifest.splits), shards.index("train")["label"].tolist()) == (
        (),
        ["train"],
        [-1, -1],
    )
    assert sorted(shards.names("train")) == ["1.jpg", "more/2.png"]


def test_the_work_of_listing_grows_no_faster_than_the_classes():
    def calls(count):
        files = {f"{split}/c{n}/1.jpg": File("", 1) for split in ("train", "val") for n in range(count)}
        with cProfile.Profile() as profile:
            assert len(layouts.read(*layouts.recognise(Tree("/x", files, None)), SourceOptions()).classes) == count
        return pstats.Stats(profile).total_calls

    assert calls(22_000) < 1.5 * 44 * calls(500)  # more classes than ImageNet-21k has
