# ImageNet from scratch, with the WaveCNet paper's schedule.
base: wavecnet-resnet18
model: {backbone: torchvision/densenet121}
