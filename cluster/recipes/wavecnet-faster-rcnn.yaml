# COCO, with the WaveCNet paper's 12 epochs. They are stage 2's, which keeps the backbone's norm statistics frozen.
# To start from a trained WaveCNet, give its run as model.pretrained.
batch_size: 16
resolutions: []
group_by_aspect: true
model: {detector: faster_rcnn, backbone: resnet50.tv_in1k, front: resize, wavelet: haar}
stage2: {epochs: 12, lr: 0.02, warmup: 0.006, decay: step, decay_at: [8, 11]}
optimizer: {name: sgd, weight_decay: 1.0e-4, decay_norms: true}
validate_every: 1
log_every: 50
retries: 20
