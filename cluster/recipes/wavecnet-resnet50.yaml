# ImageNet from scratch, with the WaveCNet paper's schedule.
base: wavecnet-resnet18
model: {backbone: resnet50.tv_in1k}
