# A pretrained ResNet-18 on your own images, from a few dozen to many thousands.
# PAC-FNO starts as plain enlargement, so the backbone needs no stage 1 to get used to it.
batch_size: 32
stage2: {epochs: 4, min_steps: 60, lr: 1.0e-3, backbone_lr: 4.0e-5}
optimizer: {spectral_lr_scale: 5}
augment: {smallest_crop: 0.35}
loader: {cache_gb: 10}
