"""Reads weights files as other programs save them, without running anything that is in them."""

import argparse
import json
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pacfno.errors import DamagedFile, ModelError
from pacfno.hub import CONFIG, WEIGHT_FILES
from pacfno.saving import FORMAT, deserialise

CURE = "give a state_dict, or a checkpoint that holds one"
OLD_FORMAT = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")  # as it is pickled, at the start
MAX_DEPTH = 5  # of dictionaries in dictionaries
CLASS_KEYS = ("classes", "class_names", "label_names", "class_to_idx", "label2id", "idx_to_class", "id2label")
BACKBONE_KEYS = ("architecture", "arch", "model_name", "backbone", "model")
# Arguments of a timm model that change nothing in eval mode, or that the tensors' shapes give away.
HARMLESS_ARGUMENTS = {"num_classes", "img_size", "drop_rate", "drop_path_rate"}

_NUMPY = {"scalar": np.float64().__reduce__()[0], "_reconstruct": np.empty(0).__reduce__()[0]}
ALLOWED: list[Any] = [
    argparse.Namespace,
    np.dtype,
    np.ndarray,
    *{type(np.dtype(code)) for code in "?bhilqBHILQefdU"},
    *((own, f"numpy.{core}.multiarray.{name}") for name, own in _NUMPY.items() for core in ("core", "_core")),
]
# Settings that trainers keep beside the weights. Each is read as an empty dictionary, and its module is not imported.
PASSED_OVER = {
    "builtins": ("dict", "list", "int", "float", "range", "slice"),
    "collections": ("defaultdict",),
    "datetime": ("datetime", "timedelta"),
    "easydict": ("EasyDict",),
    "lightning.fabric.utilities.data": ("AttributeDict",),
    "lightning_fabric.utilities.data": ("AttributeDict",),
    "pytorch_lightning.utilities.parsing": ("AttributeDict",),
    "omegaconf.base": ("ContainerMetadata", "Metadata"),
    "omegaconf.dictconfig": ("DictConfig",),
    "omegaconf.listconfig": ("ListConfig",),
    "omegaconf.nodes": ("AnyNode", "BooleanNode", "FloatNode", "IntegerNode", "StringNode"),
    "pathlib": ("Path", "PosixPath", "WindowsPath"),
    "pathlib._local": ("Path", "PosixPath", "WindowsPath"),
    "types": ("SimpleNamespace",),
    "typing": ("Any",),
}


class _PassedOver:
    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()  # torch fills only its own kinds of dictionary


class WeightsFile(NamedTuple):
    path: Path
    tensors: dict[str, Tensor]  # all that it has, under dotted keys such as `state_dict.model.conv1.weight`
    settings: dict[str, Any]  # its other entries, with those of its hyperparameters and of timm's config.json

    @property
    def classes(self) -> tuple[str, ...] | None:
        for own in (self.settings.get(key) for key in CLASS_KEYS):
            if isinstance(own, Mapping):
                rows = {row: name for name, row in own.items() if isinstance(row, int)}
                rows = rows or {int(row): name for row, name in own.items() if str(row).isdecimal()}
                own = [rows.get(row) for row in range(len(own))]
            if isinstance(own, (list, tuple)) and own and all(isinstance(name, str) for name in own):
                return tuple(map(str, own)) if len(set(own)) == len(own) else None
        return None

    @property
    def backbones(self) -> list[str]:
        """What it calls its network. These may be anything, such as a class of its author's."""
        named = [own for key in BACKBONE_KEYS if isinstance(own := self.settings.get(key), str)]
        return [f"{name}.{tag}" for name in named if (tag := self.published.get("tag"))] + named

    @property
    def size(self) -> int | None:
        return self.published.get("input_size", [None])[-1]

    @property
    def published(self) -> dict[str, Any]:
        """timm's `pretrained_cfg`, with the input size and the normalisation."""
        return own if isinstance(own := self.settings.get("pretrained_cfg"), dict) else {}


def read_weights(path: Path) -> WeightsFile:
    content = _load(path)
    tensors = dict(_tensors(content))
    if not tensors:
        raise ModelError(f"{path} is not a weights file: it holds no named tensors; {CURE}")
    settings: dict[str, Any] = {}
    for own in (content, *(content.get(key) for key in ("args", "config", "hyper_parameters"))):
        settings |= vars(own) if isinstance(own, argparse.Namespace) else own if isinstance(own, dict) else {}
    return WeightsFile(path, tensors, settings | _timm_config(path))


def _load(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull` in its repository")
    if start.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise ModelError(f"{path} is a web page, not the weights; download the file that the page links to")
    if OLD_FORMAT in start:
        raise ModelError(
            f"{path} is in the format of PyTorch before 1.6, which torch cannot read without letting it run code; "
            "if you trust it, convert it: torch.save(torch.load(FILE, 'cpu', weights_only=False), NEW_FILE)"
        )
    if start[8:9] == b"{":
        tensors, metadata = deserialise(path)
        if metadata.get("format") == "pacfno-checkpoint":
            raise ModelError(f"{path} is for resuming its run; finish the run, and give its folder")
        if metadata.get("format") == FORMAT:  # its front would be lost
            raise ModelError(f"{path} is a pacfno model; open it with `pacfno.load`")
        return tensors
    if path.suffix == ".onnx" or _is_torchscript(path):
        raise ModelError(f"{path} is an exported program, not a weights file; {CURE}")
    passed_over = [(_PassedOver, f"{module}.{name}") for module, names in PASSED_OVER.items() for name in names]
    try:
        with torch.serialization.safe_globals(ALLOWED + passed_over), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # each format fails in its own way
        if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL ([\w.]+)", str(error))):
            raise ModelError(
                f"{path} is not a weights file alone: it holds a pickled {found[1]}, which could run code; "
                "load it where it was made, and save `model.state_dict()`"
            ) from None
        raise DamagedFile(f"{path} is damaged, or is not a weights file; copy it again, or {CURE}") from error


def _is_torchscript(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith("/constants.pkl") for name in archive.namelist())
    except zipfile.BadZipFile:
        return False


def _tensors(content: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    for key, value in content.items() if isinstance(content, Mapping) and depth < MAX_DEPTH else ():
        if isinstance(value, Tensor):
            yield f"{prefix}{key}".replace("_orig_mod.", ""), value.detach()  # torch.compile's, at any depth
        elif isinstance(key, str):  # an optimiser's state is numbered
            yield from _tensors(value, f"{prefix}{key}.", depth + 1)


def _timm_config(path: Path) -> dict[str, Any]:
    """The file that timm saves beside the weights of a model for the hub."""
    beside = path.with_name(CONFIG)
    try:
        config = json.loads(beside.read_text()) if path.name in WEIGHT_FILES else {}
    except (OSError, ValueError):
        return {}
    if not isinstance(config, dict) or "architecture" not in config:
        if isinstance(config, dict) and "transformers_version" in config:
            raise ModelError(f"{path} is a model of the transformers library; give one of timm's")
        return {}
    if changed := set(config.get("model_args") or ()) - HARMLESS_ARGUMENTS:
        raise ModelError(
            f"{path} is {config['architecture']} with another {min(changed)}; build that in a function of your own, "
            "and name it in model.backbone as module:function"
        )
    return config
