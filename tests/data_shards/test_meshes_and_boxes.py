import codecs
import json
import shutil

import numpy as np
import pytest
import torch
import trimesh
import webdataset

from data_shards import DataError, ShardLoader, prepare, survey, voxels
from tests.making import COLOURS, picture, put, scenes, solids

BRICK = trimesh.creation.box([4, 1.9, 0.9])
OFF = BRICK.export(file_type="off")


def encoded(content):
    return content.encode() if isinstance(content, str) else content


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *((f"a.{format}", BRICK.export(file_type=format)) for format in ("off", "obj", "stl", "ply")),
        ("fused.off", OFF.replace("OFF\n", "OFF")),
        ("windows.OFF", codecs.BOM_UTF8 + OFF.replace("\n", "\r\n").encode()),
        ("far.off", BRICK.copy().apply_scale(1000).apply_translation([5e4, -7, 3]).export(file_type="off")),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_a_brick_becomes_its_hollow_shell(name, content):
    shell = np.zeros((32, 32, 32), dtype=bool)
    shell[:, 8:24, 12:20] = True
    shell[1:-1, 9:23, 13:19] = False
    assert np.array_equal(voxels.voxelise(encoded(content), name), shell)


BROKEN = {
    "empty": "",
    "prose": "not a mesh",
    "cut_in_vertices": OFF[:100],
    "cut_in_faces": "\n".join(OFF.splitlines()[:-4]),
    "bad_index": "OFF\n3 1 0\n0 0 0\n1 0 0\n0 1 0\n3 0 1 7\n",
    "not_a_number": "OFF\n3 1 0\n0 0 0\n1 0 0\n0 nan 0\n3 0 1 2\n",
    "a_line": "OFF\n3 1 0\n0 0 0\n1 0 0\n2 0 0\n3 0 1 2\n",
}


def test_every_broken_mesh_is_named_and_can_be_skipped(tmp_path):
    root = solids(tmp_path / "source", train=2, test=1)
    for name, content in BROKEN.items():
        put(root / "box/train" / f"{name}.off", content)
    with pytest.raises(DataError) as refusal:
        prepare.shard(str(root), str(tmp_path / "out"))
    assert all(f"{name}.off: " in str(refusal.value) for name in BROKEN)
    shards = prepare.shard(str(root), str(tmp_path / "out"), skip_bad=True)
    assert (shards.kind, shards.classes, survey.verify(shards)) == ("voxels", ("ball", "box", "cone", "ring"), 12)
    (batch,) = ShardLoader(shards, "val", 4, [32]).epoch()
    assert batch.views[32].shape == (4, 1, 32, 32, 32) and sorted(batch.targets.tolist()) == [0, 1, 2, 3]
    first = next(iter(webdataset.WebDataset(shards.locate("val-000000.tar"), shardshuffle=False).decode()))
    assert np.array_equal(first["npz"]["voxels"], batch.views[32][0, 0] == 255) and first["cls"] == batch.targets[0]


@pytest.mark.parametrize(("short_side", "workers"), [(None, 0), (48, 2)])
def test_boxes_move_with_their_image(tmp_path, short_side, workers):
    shards = prepare.shard(str(scenes(tmp_path / "source", train=16, val=4)), str(tmp_path / "out"), short_side)
    (batch,) = ShardLoader(shards, "train", 16, [60, 200], workers=workers).epoch(0)
    assert sorted(len(target["boxes"]) for target in batch.targets) == [0] * 4 + [1] * 4 + [2] * 8
    assert sum(target["crowd"].sum() for target in batch.targets) == 4
    assert {bool(target["boxes"][0, 0] > 0.5) for target in batch.targets if len(target["boxes"])} == {False, True}
    for resolution, views in batch.views.items():
        for view, target in zip(views, batch.targets, strict=True):
            assert min(view.shape[1:]) == resolution
            painted = torch.full_like(view, 128)
            for box, label in zip(target["boxes"], target["labels"], strict=True):
                left, top, right, bottom = (box * torch.tensor([view.shape[2], view.shape[1]] * 2)).round().int()
                painted[:, top:bottom, left:right] = torch.tensor(COLOURS[shards.classes[label]]).view(3, 1, 1)
            assert ((painted.float() - view).abs() > 60).float().mean() < 0.015


def edited(root, change):
    file = root / "annotations/instances_train2017.json"
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content, indent=1), encoding="utf-8-sig", newline="\r\n")
    return str(root)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda c: c["annotations"][0].update(bbox=[80, 5, 30, 9]),
            r"0\.jpg: the box .* annotation 1 lies outside its 90×130",
        ),
        (lambda c: c["annotations"][0].update(bbox=[20, 5, -3, 9]), "annotation 1 lies outside"),
        (lambda c: c["annotations"][0].update(image_id=99), "image 99 of .*: annotation 1 is for this image"),
        (lambda c: c["images"][1].update(file_name="gone.jpg"), r"gone\.jpg"),
        (lambda c: c["images"][2].update(width=130, height=90), r"2\.jpg: upright it is 90×130"),
        (lambda c: c["annotations"][0].update(category_id=5), "annotation 1 in .* has category 5"),
        (lambda c: c["annotations"][2].pop("bbox"), r"annotations\.2\.bbox"),
        (lambda c: c["images"][1].update(id=7), "same id"),
    ],
)
def test_a_faulty_annotation_is_named(tmp_path, change, words):
    with pytest.raises(DataError, match=words):
        prepare.shard(edited(scenes(tmp_path / "source", train=4, val=1), change), str(tmp_path / "out"))


def test_changed_annotations_are_sharded_again_and_rounding_is_allowed(tmp_path):
    root = scenes(tmp_path, train=4, val=1)
    before = prepare.open_data(str(root))
    after = prepare.open_data(edited(root, lambda c: c["annotations"][0].update(bbox=[60.5, 0, 30, 0])))
    assert before.identity != after.identity


@pytest.mark.parametrize(
    ("file", "images"),
    [
        ("{}/_annotations.coco.json", "{}"),
        ("annotations/instances_{}.json", "images/{}"),
        ("export/{}.json", "export/data_{}"),
    ],
)
def test_boxes_as_tools_export_them(tmp_path, file, images):
    root = scenes(tmp_path / "coco", train=4, val=2)
    for split, name in (("train", "Train"), ("val", "valid")):
        content = json.loads((root / f"annotations/instances_{split}2017.json").read_text())
        children = [own | {"supercategory": "paint"} for own in content["categories"]]
        content["categories"] = [{"id": 0, "name": "paint", "supercategory": "none"}, *children]
        shutil.copytree(root / f"{split}2017", tmp_path / "export" / images.format(name))
        put(tmp_path / "export" / file.format(name), json.dumps(content))
    assert prepare.open_data(str(tmp_path / "export")).identity == prepare.open_data(str(root)).identity


def test_a_stray_mesh_does_not_hide_class_folders(tmp_path):
    for name in ("a/1.jpg", "a/2.jpg", "b/1.jpg", "b/2.jpg"):
        put(tmp_path / name, picture())
    put(tmp_path / "a/notes.obj", "v 0 0 0")
    shards = prepare.open_data(str(tmp_path))
    assert (shards.kind, shards.manifest.unused) == ("images", ("a/notes.obj",))


def test_real_sets(real_data):
    meshes, coco = (prepare.open_data(str(real_data / name)) for name in ("modelnet", "coco"))
    (batch,) = ShardLoader(meshes, "val", 2, [32]).epoch()
    assert meshes.classes == ("bathtub", "bed") and all(500 < grid.bool().sum() < 8000 for grid in batch.views[32])
    (batch,) = ShardLoader(coco, "train", 24, [64]).epoch(0)
    assert len(coco.classes) == 80 and sum(len(target["boxes"]) for target in batch.targets) == 317
