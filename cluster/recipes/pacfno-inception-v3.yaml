# ImageNet at 299 px, with the PAC-FNO paper's Table 9.
base: pacfno-resnet18
model: {backbone: inception_v3.tv_in1k}
