"""torchvision's Faster R-CNN and RetinaNet, with a feature pyramid on a ResNet that may be a WaveCNet."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN, RetinaNet
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool, LastLevelP6P7

from pacfno.backbones import create_backbone
from pacfno.config import ModelConfig
from pacfno.errors import ModelError
from pacfno.model import Model, channels_last

SHORT_SIDE, LONG_SIDE = 800, 1333
LAYERS = ("layer1", "layer2", "layer3", "layer4")

Objects = dict[str, Tensor]  # `boxes` (N, 4) as left, top, right, bottom in pixels; `labels`; and, if found, `scores`


class Detector(Model):
    """Images in [0, 1], each (3, h, w) -> the objects in each. Labels count in `classes`.

    In train mode it takes the true objects too, and gives a mapping of losses.
    Nothing in it is compiled, since nearly every batch is padded to another shape.
    """

    def __init__(self, config: ModelConfig, classes: Sequence[str]) -> None:
        super().__init__(config, classes, config.size or SHORT_SIDE, "detection")
        published = create_backbone(config.backbone)
        children = dict(published.network.named_children())
        if not {"conv1", *LAYERS} <= set(children):
            raise ModelError(f"a detector needs a ResNet, not {config.backbone}; try resnet50.tv_in1k")
        two_stage = config.detector == "faster_rcnn"
        layers = LAYERS if two_stage else LAYERS[1:]
        self.front = nn.Identity()
        self.backbone = _Features(children, layers)
        widths: list[Any] = [children[name].get_submodule("0.conv1").in_channels for name in LAYERS[1:]]
        widths.append(published.network.get_submodule(published.head).in_features)
        self.background = int(two_stage)  # Faster R-CNN keeps class 0 for it
        self.detection = (FasterRCNN if two_stage else RetinaNet)(
            _Pyramid(self.backbone, widths[-len(layers) :], two_stage),
            num_classes=len(classes) + self.background,
            min_size=self.size,
            max_size=self.size * LONG_SIDE // SHORT_SIDE,
            image_mean=published.mean,
            image_std=published.std,
        )
        # torchvision places anchors and boxes in the type of these outputs, and bfloat16 would be pixels out.
        heads = ("rpn.head", "roi_heads.box_predictor") if two_stage else ("head",)
        for name in ("backbone", *heads):
            self.detection.get_submodule(name).register_forward_hook(_in_float32)
        self.convert(config)

    def omits(self, key: str) -> bool:
        return key.startswith("backbone.fc.") or super().omits(key)

    def backbone_input(self, images: Sequence[Tensor]) -> Tensor:
        return channels_last(self.detection.transform(list(images))[0].tensors)

    def forward(self, images: Sequence[Tensor], targets: Sequence[Objects] | None = None) -> Any:
        if targets is not None:
            return self.detection(list(images), _relabelled(targets, self.background))
        return _relabelled(self.detection(list(images)), -self.background)


class _Features(nn.ModuleDict):
    """A ResNet's children up to the last of `outputs`, whose feature maps it gives under the keys "0", "1", ..."""

    def __init__(self, children: dict[str, nn.Module], outputs: tuple[str, ...]) -> None:
        super().__init__(dict(islice(children.items(), list(children).index(outputs[-1]) + 1)))
        self.outputs = outputs

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        maps: dict[str, Tensor] = {}
        for name, layer in self.items():
            x = layer(x)
            if name in self.outputs:
                maps[str(len(maps))] = x
        return maps


class _Pyramid(nn.Module):
    out_channels = 256

    def __init__(self, body: nn.Module, widths: list[int], two_stage: bool) -> None:
        super().__init__()
        # In a tuple it is no child of this module, so its weights keep the keys that they have in a classifier.
        self.body = (body,)
        extra = LastLevelMaxPool() if two_stage else LastLevelP6P7(self.out_channels, self.out_channels)
        self.fpn = FeaturePyramidNetwork(widths, self.out_channels, extra)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return self.fpn(self.body[0](channels_last(x)))


def _in_float32(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    if isinstance(outputs, Tensor):
        return outputs.float()
    if isinstance(outputs, dict):
        return {key: _in_float32(module, inputs, value) for key, value in outputs.items()}
    return type(outputs)(_in_float32(module, inputs, value) for value in outputs)


def _relabelled(images: Sequence[Objects], shift: int) -> list[Objects]:
    return [objects | {"labels": objects["labels"] + shift} for objects in images]
