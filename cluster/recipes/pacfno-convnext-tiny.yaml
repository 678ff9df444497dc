# ImageNet, with the PAC-FNO paper's Table 9 and its weights.
base: pacfno-resnet18
model: {backbone: torchvision/convnext_tiny, stages: 2, branches: 4}
stage1: {lr: 2.0e-4}
stage2: {lr: 2.0e-6}
