# ImageNet, with the PAC-FNO paper's Table 9 and its weights.
base: pacfno-resnet18
model: {backbone: torchvision/vit_b_16}
