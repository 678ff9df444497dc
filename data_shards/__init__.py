"""Files on disk or S3 in, batches out."""

from typing import TYPE_CHECKING, Any

from data_shards.errors import DataError

if TYPE_CHECKING:
    from data_shards.loader import LoaderPool, ShardLoader

__all__ = ["DataError", "LoaderPool", "ShardLoader"]


def __getattr__(name: str) -> Any:
    # The loader brings torch, which a command does not need in order to check its options and its data.
    if name in ("LoaderPool", "ShardLoader"):
        from data_shards import loader

        return getattr(loader, name)
    raise AttributeError(f"module 'data_shards' has no attribute {name!r}")
