batch_size: 16
resolutions: [32, 64]
native_sizes: true
fit_size: true
distill: 1
zero_head: true
model: {backbone: tf_efficientnet_b0.ns_jft_in1k}
stage2: {epochs: 3, min_steps: 400, lr: 3.0e-3, backbone_lr: 1.5e-4}
optimizer: {front_lr_scale: 0.03, spectral_lr_scale: 10, new_head_lr_scale: 3}
augment: {smallest_crop: 0.5, flip: false}
degrade: {probability: 0.65}
loader: {cache_gb: 10}
