# The first step on a fine-grained set: ConvNeXt-Tiny alone, at 224 px. Its run is the paper's Resize baseline, and
# the model.pretrained of the second step. Optimiser and augmentation are the PAC-FNO paper's Table 8. It gives no
# length or backbone rate for this step, so those are ours.
batch_size: 128
model: {backbone: torchvision/convnext_tiny, front: resize}
stage1: {epochs: 100, lr: 1.0e-3, backbone_lr: 1.0e-4, warmup: 0.05}
optimizer: {name: adamw, weight_decay: 0.05}
augment: {policy: trivial, erasing: 0.1, mixup: 0.2, cutmix: 1.0, label_smoothing: 0.1}
validate_every: 10
retries: 20
