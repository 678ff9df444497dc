# The robust recipe for the whole of ImageNet on 8 GPUs, in a tenth of the PAC-FNO paper's 180 epochs.
# Unconfirmed: it has never been run at that size, and its rates are scaled from those of robust.
base: robust
batch_size: 1024
resolutions: [32, 64, 128]
native_sizes: false
fit_size: false
stage2: {epochs: 18, min_steps: 0, warmup: 0.03, backbone_lr: 8.0e-4}
optimizer: {front_lr_scale: 0.1, clip: 5}
blend: 0  # it trades what was learned for what a short run forgets
augment: {smallest_crop: 0.25, flip: true}
loader: {cache_gb: 0}
validate_every: 2
log_every: 50
retries: 20
