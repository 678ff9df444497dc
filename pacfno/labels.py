"""Class names for people."""

from functools import cache

from timm.data import ImageNetInfo


def readable(name: str) -> str:
    """The English for an ImageNet synset, such as "tench" for n01440764. Any other name is itself."""
    return _lemmas()[name].partition(",")[0] if name in _lemmas() else name


@cache
def _lemmas() -> dict[str, str]:
    info = ImageNetInfo()
    return {synset: info.label_name_to_description(synset) for synset in info.label_names()}
