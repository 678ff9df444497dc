import pytest

from data_shards import DataError, ShardLoader
from tests.data_shards.downloads import download, labels, sharded, summary

FLAT = "images/001.jpg images/002.jpg images/003.png"
RIGHT = {"all": {"images/001.jpg": "cat", "images/002.jpg": "big dog", "images/003.png": "cat"}}


@pytest.mark.parametrize(
    "table",
    [
        "image,label\n001.jpg,cat\n002.jpg,big dog\n003.png,cat\n",
        "\ufeffLabel;Width;File Name\r\ncat;1,5;001.jpg\r\n\r\nbig dog;2,5;002.jpg\r\ncat;3;003.png\r\n;;\r\n",
        "Pets, as of May\n\nid\tclass\n001\tcat\n002\tbig dog\n003\tcat\n",
        'Pets,,\n,id,breed\n0,1,cat\n1,2,"big dog"\n2,3,cat\n',
        "images\\001.jpg|cat\n./images/002.jpg|big dog\n/kaggle/input/003.png|cat\n",
        "file,class_id,class_name\n001.jpg,0,cat\n002.jpg,1,big dog\n003.png,0,cat\n",
        "image,label\n001.jpg,cat \n002.jpg,big\xa0dog\n003.png,cat\0\n",
        "001.jpg cat\r\n002.jpg big dog\r\n003.png cat\r\n",
        "bild, tier\n001.jpg, cat\n002.jpg, big dog\n003.jpg, cat\n",
        "filename,cat,big dog\n001.jpg,1,0\n002.jpg,0,1\n003.png,1.0,0.0\n",
        "001.jpg\tcat\t0\t7\n002.jpg\tbig dog\t1\t7\n003.png\tcat\t0\t6\n",
    ],
)
def test_a_table_however_it_was_saved(tmp_path, table):
    assert labels(sharded(download(tmp_path, FLAT, {"labels.csv": table}))) == RIGHT


@pytest.mark.parametrize(
    ("images", "files", "expected", "unused"),
    [
        (  # a competition, whose test images have the training images' names
            "train_images/0.jpg train_images/1.jpg test_images/0.jpg",
            {
                "train.csv": "id,label\n0,1\n1,0\n",
                "test.csv": "id,width\n0,8\n",
                "sample_submission.csv": "id,label\n0,0\n",
            },
            "all: 0 1",
            "test_images/, 1 unlabelled image; sample_submission.csv; test.csv",
        ),
        (
            "train/1.jpg train/2.jpg test/3.jpg test/4.jpg",
            {"train.csv": "id,label\n1,a\n2,b\n", "test.csv": "id,label\n3,a\n4,b\n"},
            "train: a b; val: a b",
            "",
        ),
        (
            "train/1.jpg train/2.jpg test/3.jpg test/4.jpg",
            {"train.csv": "id,label\n1,0\n2,1\n", "test.csv": "id,label\n3,-1\n4,-1\n"},
            "all: 0 1",
            "test/, 2 unlabelled images; test.csv",
        ),
        (
            "1.jpg 2.jpg 3.jpg 4.jpg 5.jpg",
            {"all.csv": "path,set,label\n1.jpg,Train,a\n2.jpg,Train,b\n3.jpg,dev,a\n4.jpg,test,b\n5.jpg,test,\n"},
            "train: a b; val: a; test: b",
            "1 unlabelled image in the top folder: 5.jpg",
        ),
        (
            "x/1.jpg x/2.jpg x/3.jpg",
            {"labels.csv": "name,label,is_valid\n1.jpg,a,False\n2.jpg,b,False\n3.jpg,b,True\n"},
            "train: a b; val: b",
            "",
        ),
        (  # Tiny ImageNet
            "train/a/images/a_0.JPEG train/b/images/b_0.JPEG val/images/val_0.JPEG",
            {"val/val_annotations.txt": "val_0.JPEG\tb\t0\t0\t7\t7\n", "train/a/a_boxes.txt": "a_0.JPEG\t0\t0\t7\t7\n"},
            "train: a b; val: b",
            "train/a/a_boxes.txt",
        ),
        (  # the traffic signs' own archives
            "Final_Training/Images/00003/0.png Final_Training/Images/00014/0.png Final_Test/Images/00000.png",
            {"GT-final_test.csv": "Filename;Width;ClassId\n00000.png;8;14\n"},
            "train: 00003 00014; val: 00014",
            "",
        ),
        (
            "images/a/1.jpg images/a/2.jpg images/b/1.jpg images/b/2.jpg",
            {"TrainImages.txt": "a/1.jpg\nb/1.jpg\n", "TestImages.txt": "b/2.jpg\n"},
            "train: a b; val: b",
            "1 unlabelled image in images/a/: images/a/2.jpg",
        ),
        (
            "images/a/1.jpg images/a/2.jpg images/b/1.jpg images/b/2.jpg",
            {"lists/train.txt": "a/1.jpg 0\nb/1.jpg 1\n", "lists/val.txt": "a/2.jpg 0\nb/2.jpg 1\n"},
            "train: a b; val: a b",
            "",
        ),
        (
            "images_part_1/x.jpg images_part_1/y.jpg images_part_2/z.jpg",
            {"metadata.csv": "image_id,dx,dx_type,age\nx,nv,histo,40\ny,mel,histo,50\nz,nv,follow_up,40\n"},
            "all: mel nv nv",
            "",
        ),
        (
            "big+cat/1.jpg big+cat/2.jpg dog/1.jpg",
            {"train.txt": "big cat/1.jpg 0\ndog/1.jpg 1\n", "test.txt": "big cat/2.jpg 0\n"},
            "train: big cat dog; val: big cat",
            "",
        ),
        ("a/1.jpg b/2.jpg", {"credits.csv": "file,author\n1.jpg,Ann\n2.jpg,Bo\n"}, "all: a b", "credits.csv"),
        (
            "train/1.jpg train/2.jpg test/1.jpg",
            {
                "train/metadata.jsonl": '{"file_name": "1.jpg", "label": 0}\n{"file_name": "2.jpg", "label": 1}\n',
                "test/metadata.jsonl": '{"file_name": "1.jpg", "label": 1}\n',
            },
            "train: 0 1; val: 1",
            "",
        ),
    ],
)
def test_downloads_with_tables(tmp_path, images, files, expected, unused):
    shards = sharded(download(tmp_path, images, files))
    assert (summary(shards), "; ".join(shards.manifest.unused)) == (expected, unused)


@pytest.mark.parametrize(
    ("table", "words", "cure"),
    [
        (
            "file,age,sex\n001.jpg,3,f\n002.jpg,4,m\n003.png,3,m\n",
            "--label_column one of age, sex",
            {"label_column": "sex"},
        ),
        ("file,label,category\n001.jpg,a,f\n002.jpg,b,m\n003.png,a,m\n", "--label_column", {"label_column": "3"}),
        (
            "left,right,label\n001.jpg,002.jpg,f\n002.jpg,003.png,m\n003.png,001.jpg,m\n",
            "--image_column",
            {"image_column": "left"},
        ),
        ("file,label\n001.jpg,a\n002.jpg,b\n003.png,a b\n", "several labels", None),
        ("file,label\n001.jpg,a\n001.jpg,b\n002.jpg,a\n", "also labelled 'a'", None),
        ("file,label,age\n001.jpg,,3\n002.jpg,,4\n003.png,,3\n", r"mend labels\.csv", None),
        ("file,label\n001.jpg,a\n002.jpg,A\n", "both 'A' and 'a'", None),
        ("file,label\n001.jpg,a\n002.jpg,big, dog\n", "line 3 of .* more cells", None),
        ("file,label\n000.jpg,a\n001.jpg,a\n002.jpg,b\n", r"000\.jpg: it is listed, and is not there", None),
        ("file,label,split\n001.jpg,a,0\n002.jpg,b,1\n", "'0', which is no split", None),
        ("file,label\n001.jpg,crème\n".encode("latin-1"), "save it as UTF-8", None),
    ],
)
def test_a_doubt_is_refused_and_an_option_settles_it(tmp_path, table, words, cure):
    root = download(tmp_path, FLAT, {"labels.csv": table})
    with pytest.raises(DataError, match=words):
        sharded(root)
    assert not cure or list(map(labels(sharded(root, **cure))["all"].get, FLAT.split())) == ["f", "m", "m"]


def test_a_table_that_contradicts_the_folders_is_refused(tmp_path):
    root = download(tmp_path, "a/1.jpg a/2.jpg b/3.jpg", {"labels.csv": "file,label\n1.jpg,a\n2.jpg,b\n3.jpg,b\n"})
    with pytest.raises(DataError, match=r"a/2\.jpg is labelled 'b'"):
        sharded(root)
    assert (summary(sharded(root, label_column="label")), summary(sharded(root, "folders"))) == (
        "all: a b b",
        "all: a a b",
    )


def test_numbered_folders_beside_a_table_may_be_patients(tmp_path):
    table = "path,finding\np1/1.jpg,ill\np1/2.jpg,well\np2/1.jpg,well\np2/2.jpg,well\n"
    root = download(tmp_path, "p1/1.jpg p1/2.jpg p2/1.jpg p2/2.jpg", {"data.csv": table})
    with pytest.raises(DataError, match="--label_column one of finding"):
        sharded(root)
    assert summary(sharded(root, label_column="finding")) == "all: ill well well well"


def test_a_group_stays_on_one_side(tmp_path):
    rows = "".join(f"{n}.jpg,{n % 2},p{n // 4}\n" for n in range(80))
    root = download(tmp_path, " ".join(f"{n}.jpg" for n in range(80)), {"labels.csv": "file,label,patient\n" + rows})
    assert "--group_column" in sharded(root).manifest.unused[0]
    shards = sharded(root, group_column="patient")
    train, val = ({int(name[:-4]) // 4 for name in shards.names(split)} for split in ("train", "val"))
    assert val and not train & val and len(train | val) == 20 and not shards.manifest.dropped
    trained = {n for batch in ShardLoader(shards, "train", 1, [8], holdout=0.2).epoch() for n in batch.indices.tolist()}
    held = {n for batch in ShardLoader(shards, "holdout", 8, [8], holdout=0.2).epoch() for n in batch.indices.tolist()}
    trained, held = ({int(shards.names("train")[n][:-4]) // 4 for n in own} for own in (trained, held))
    assert held and not trained & held and trained | held == train
    with pytest.raises(DataError, match="no column 'doctor'; give --group_column one of file, label, patient"):
        sharded(root, group_column="doctor")


def test_a_group_that_a_given_split_divides_leaves_validation(tmp_path):
    table = "file,label,video,split\n1.jpg,a,x,train\n2.jpg,a,x,val\n3.jpg,a,y,val\n4.jpg,a,z,val\n"
    shards = sharded(download(tmp_path, "1.jpg 2.jpg 3.jpg 4.jpg", {"labels.csv": table}), group_column="video")
    assert (sorted(shards.names("val")), shards.manifest.dropped) == (["3.jpg", "4.jpg"], {"2.jpg": "1.jpg"})


def test_the_traffic_signs(real_data):
    found = labels(shards := sharded(real_data / "gtsrb"))
    assert (shards.classes, len(found["train"]), len(found["val"])) == (("3", "5", "7", "14"), 1000, 480)
    assert found["val"]["Test/03376.png"] == "3" and shards.split("train").sources.short_side.most == 177
