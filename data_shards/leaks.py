"""Keeps training images out of validation. Both the split and the search for repeats go by a digest of each file."""

import hashlib

import numpy as np

VALIDATION_SHARE = 0.2


def digest(content: bytes | memoryview) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


def group_digest(group: str) -> int:
    return digest(group.encode(errors="backslashreplace")) if group else 0


def held_out(content_digest: int, group: int, seed: int) -> bool:
    """Whether a sample goes to validation, where the source has no such split.

    It depends on no other sample. A quota for each class would move training images across as files come and go.
    """
    return digest(b"%d %d" % (group or content_digest, seed)) < VALIDATION_SHARE * 2**64


def repeats(sources: np.ndarray, training: np.ndarray) -> np.ndarray:
    """For each of some SOURCE_ROWs, the position among `training` of the same image or group, or -1."""
    found = np.full(len(sources), -1)
    for column in ("group", "digest"):
        order = np.argsort(training[column], kind="stable")
        nearest = order[np.searchsorted(training[column][order], sources[column]).clip(max=len(order) - 1)]
        same = (training[column][nearest] == sources[column]) & (sources[column] != 0)
        found[same] = nearest[same]
    return found
