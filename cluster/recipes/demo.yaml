# A tiny network from scratch on the generated set: a minute or two on a laptop, with no download.
batch_size: 64
resolutions: [16, 32]
curve_points: 3
model: {backbone: test_resnet, pretrained: false, size: 64}
stage1: {epochs: 2, lr: 3.0e-3}
stage2: {epochs: 4, lr: 3.0e-3, backbone_lr: 1.0e-3}
augment: {smallest_crop: 0.7}
loader: {cache_gb: 1}
