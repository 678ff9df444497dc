"""The words in a folder's or a file's name that say what it is for."""

import re
from functools import lru_cache

from data_shards.manifest import Validation

SPLITS = ("train", "val", "test")
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training", "trainval", "trn"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "tests"), "test"),
}
IMAGE_WORDS = frozenset({"images", "imgs", "jpegimages"})
UNLABELLED_WORDS = frozenset({"unlabelled", "unlabeled", "pred", "predict", "prediction", "predictions", "inference"})
# A folder that is named with these alone holds images of any class.
CONTAINER_WORDS = IMAGE_WORDS | {"image", "img", "photos", "pics", "data", "dataset", "set", "split", "part", "batch"}

_JOINED = re.compile(f"^({'|'.join(SPLIT_WORDS)})({'|'.join(sorted(CONTAINER_WORDS))}|labels|list)$")


def words(name: str) -> list[str]:
    """Those of "seg_train", "TrainingSet", "train2017" and "testdata" alike."""
    found = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+", name)]
    return [part for word in found for part in _JOINED.sub(r"\1 \2", word).split()]


@lru_cache(maxsize=4096)
def split_in(name: str) -> str | None:
    """The split that a name mentions. "train_val" is for training, and "train_test_split" is none."""
    named = {SPLIT_WORDS[word] for word in words(name) if word in SPLIT_WORDS}
    return "train" if named == {"train", "val"} else named.pop() if len(named) == 1 else None


@lru_cache(maxsize=4096)
def split_along(path: str) -> str | None:
    """The split of the last part of a path that mentions one."""
    return next(filter(None, map(split_in, reversed(path.split("/")))), None)


def is_structural(name: str) -> bool:
    """Whether a name tells of the data set's make-up. A "train" is a vehicle too, and "valid" is a verdict."""
    own = words(name)
    if name.lower() in ("train", "training", "valid", "dev", "eval", "evaluation"):
        return False
    telling = IMAGE_WORDS | SPLIT_WORDS.keys() | {"unlabelled", "unlabeled"}
    return bool(telling.intersection(own)) and set(own) <= telling | CONTAINER_WORDS


def is_generic(name: str) -> bool:
    """Such as "photos" or "part_1"."""
    return bool(words(name)) and CONTAINER_WORDS.issuperset(words(name))


def is_container(name: str) -> bool:
    """Such as "images_part_1", which is no class if a table gives the labels."""
    return is_structural(name) or bool(CONTAINER_WORDS.intersection(words(name)))


def with_validation[Samples](splits: dict[str, Samples]) -> tuple[dict[str, Samples], Validation]:
    """Without a validation split, the test split is that. Without either, one is to be held out."""
    ordered = {name: splits[name] for name in SPLITS if name in splits} | splits
    if "val" not in splits and "test" in splits:
        return {"val" if name == "test" else name: own for name, own in ordered.items()}, "test"
    return ordered, "held out" if list(splits) == ["train"] else "given"
