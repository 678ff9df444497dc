# A pretrained EfficientNet-B0 on your own images, for small, noisy, blurred and hazy pictures.
# The backbone is Apache-2.0, and far more accurate than ResNet-18 for a quarter of its arithmetic.
batch_size: 16
resolutions: [32, 64]
native_sizes: true
fit_size: true
distill: 1
distill_features: 2  # this is what teaches under a new head; the model's own clean answer did harm there
zero_head: true  # timm's logits for a few classes start large, and their gradients would wreck the features
blend: 0.15
balance: auto
curve_points: 3
model: {backbone: tf_efficientnet_b0.ns_jft_in1k}
stage2: {epochs: 4, min_steps: 400, lr: 3.0e-3, backbone_lr: 2.0e-4}
optimizer: {front_lr_scale: 0.03, spectral_lr_scale: 10, new_head_lr_scale: 2}
augment: {smallest_crop: 0.5, flip: false}  # a flip may change the class, as of an arrow
degrade: {probability: 0.65, full_size_probability: 0.8, distortions: 0.6}
loader: {cache_gb: 10}
