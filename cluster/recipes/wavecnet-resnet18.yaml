# ImageNet from scratch, with the WaveCNet paper's schedule.
batch_size: 256
model: {backbone: resnet18.tv_in1k, pretrained: false, front: resize, wavelet: ch2.2}
stage1: {epochs: 90, lr: 0.1, warmup: 0, decay: step, decay_every: 30}
optimizer: {name: sgd, weight_decay: 1.0e-4, decay_norms: true}
validate_every: 5
log_every: 50
retries: 20
