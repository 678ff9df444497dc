"""Downloads made of a few files, and what is read from them."""

import itertools
import tempfile

from data_shards import prepare
from data_shards.options import SourceOptions
from tests.making import picture, put

_seeds = itertools.count(5000)


def download(root, images="", files=None):
    """`images` are paths apart by spaces, where + stands for a space. No two images are the same."""
    for path in images.split():
        format = "PNG" if path.endswith(".png") else "JPEG"
        put(root / path.replace("+", " "), picture(seed=next(_seeds), size=(8, 8), format=format))
    for path, content in (files or {}).items():
        put(root / path, content)
    return root


def sharded(source, layout=None, **options):
    out = tempfile.mkdtemp(dir=prepare.storage.home().rpartition("/")[0])
    return prepare.shard(str(source), out, layout=layout, options=SourceOptions(**options))


def labels(shards):
    """Split -> name -> class. A held-out split counts as part of "all"."""
    found = {}
    for split in shards.manifest.splits:
        own = zip(shards.names(split), shards.index(split)["label"], strict=True)
        key = "all" if shards.manifest.validation == "held out" else split
        found.setdefault(key, {}).update({name: shards.classes[label] for name, label in own})
    return found


def summary(shards):
    """Such as "train: a b; val: a", with a class for each image."""
    return "; ".join(f"{split}: {' '.join(sorted(own.values()))}" for split, own in labels(shards).items())
