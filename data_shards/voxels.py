"""A mesh file to the occupancy grid that a shard holds, and back from there to an array."""

import io
import logging
import re
from importlib.util import find_spec
from typing import Any

import numpy as np

from data_shards.errors import DataError

SIDE = 32
SUFFIXES = frozenset({".off", ".obj", ".stl", ".ply"})
POINTS_PER_CELL = 32  # drawn on each cell-sized piece of the surface
MOST_POINTS = 1 << 20


def library() -> Any:
    if not find_spec("trimesh"):
        raise DataError("meshes need an extra; run `pip install 'pacfno[meshes]'`")
    import trimesh

    logging.getLogger("trimesh").setLevel(logging.CRITICAL)
    return trimesh


def voxelise(data: bytes, name: str) -> np.ndarray:
    """bool (32, 32, 32): the cells that the surface passes through, once it is centred and its longest side fits."""
    corners = _triangles(data, name.rpartition(".")[2].lower())
    low, high = corners.min(axis=(0, 1)), corners.max(axis=(0, 1))
    corners = (corners - (low + high) / 2) * (SIDE / ((high - low).max() or 1)) + SIDE / 2
    mesh = library().Trimesh(corners.reshape(-1, 3), np.arange(3 * len(corners)).reshape(-1, 3), process=False)
    if not mesh.area > 0:
        raise DataError("its faces have no area")
    points, _ = library().sample.sample_surface(mesh, min(int(POINTS_PER_CELL * mesh.area) + 1, MOST_POINTS), seed=0)
    grid = np.zeros((SIDE,) * 3, dtype=bool)
    grid[tuple(np.concatenate([points, mesh.vertices]).astype(int).clip(0, SIDE - 1).T)] = True
    return grid


def encode(grid: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.savez_compressed(file, voxels=grid)
    return file.getvalue()


def decode(data: bytes | memoryview) -> np.ndarray:
    return np.load(io.BytesIO(data))["voxels"]


def _triangles(data: bytes, format: str) -> np.ndarray:
    """(faces, 3 corners, 3 coordinates)"""
    trimesh = library()
    try:
        mesh = trimesh.load_mesh(io.BytesIO(data), format, process=False, skip_materials=True)
        corners = np.asarray(mesh.triangles, dtype=float)
    except Exception as error:  # each format fails in its own way
        raise DataError(f"it cannot be read as a mesh: {error}") from None
    # trimesh takes a file that stops among its faces for a smaller mesh.
    promised = re.search(rb"OFF(?:\s|#.*)*\d+\s+(\d+)|element face (\d+)", data[:4096])
    if format in ("off", "ply") and promised and len(corners) < int(promised[1] or promised[2]):
        raise DataError(f"it is cut short, with {len(corners)} of its {int(promised[1] or promised[2])} faces")
    if not len(corners) or not np.isfinite(corners).all():
        raise DataError("it has no faces, or a coordinate that is not a number")
    return corners
