# ImageNet from scratch, with the WaveCNet paper's schedule.
base: wavecnet-resnet18
model: {backbone: resnet101.tv_in1k}
