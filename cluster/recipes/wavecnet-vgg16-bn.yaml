# ImageNet from scratch, with the WaveCNet paper's schedule and its lower rate for VGG.
base: wavecnet-resnet18
model: {backbone: torchvision/vgg16_bn}
stage1: {lr: 0.05}
