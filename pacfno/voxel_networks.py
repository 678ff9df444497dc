"""The WaveCNet paper's 3D networks: VGG11 and ResNet-18 in three dimensions, less their last two convolutions."""

from collections import OrderedDict

from torch import Tensor, nn

SIDE = 32


def vgg9(classes: int) -> nn.Module:
    layers, channels = list[nn.Module](), 1
    for widths in ([64], [128], [256, 256], [512, 512]):
        for width in widths:
            layers += [nn.Conv3d(channels, width, 3, padding=1, bias=False), nn.BatchNorm3d(width), nn.ReLU(True)]
            channels = width
        layers.append(nn.MaxPool3d(2))
    hidden: list[nn.Module] = [nn.Flatten()]
    for inputs in (channels * (SIDE // 16) ** 3, 4096):
        hidden += [nn.Linear(inputs, 4096), nn.ReLU(True), nn.Dropout()]
    return _network(features=nn.Sequential(*layers), hidden=nn.Sequential(*hidden), fc=nn.Linear(4096, classes))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            nn.Conv3d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm3d(outputs),
            nn.ReLU(True),
            nn.Conv3d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm3d(outputs),
        )
        self.downsample = None
        if stride > 1:
            self.downsample = nn.Sequential(nn.Conv3d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm3d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + (x if self.downsample is None else self.downsample(x))).relu()


def resnet16(classes: int) -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512]
    return _network(
        stem=nn.Sequential(nn.Conv3d(1, 64, 7, 2, 3, bias=False), nn.BatchNorm3d(64), nn.ReLU(True)),
        maxpool=nn.MaxPool3d(3, 2, 1),
        blocks=nn.Sequential(*map(Block, widths, widths[1:])),
        pool=nn.Sequential(nn.AdaptiveAvgPool3d(1), nn.Flatten()),
        fc=nn.Linear(512, classes),
    )


def _network(**parts: nn.Module) -> nn.Module:
    network = nn.Sequential(OrderedDict(parts))
    for module in network.modules():
        if isinstance(module, nn.Conv3d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    return network


NETWORKS = {"vgg9_3d": vgg9, "resnet16_3d": resnet16}
