# A pretrained ResNet-18 on your own images, from a few dozen to many thousands.
# PAC-FNO starts as plain enlargement, so the backbone needs no stage 1 to get used to it.
batch_size: 32
distill: 1  # worth 2 to 5 points at 32 px on held-out Imagenette
native_sizes: true
curve_points: 3
stage2: {epochs: 4, min_steps: 60, lr: 1.0e-3, backbone_lr: 7.0e-5}
optimizer: {front_lr_scale: 0.1, spectral_lr_scale: 10}  # a faster front costs accuracy
augment: {smallest_crop: 0.5}
loader: {cache_gb: 10}
