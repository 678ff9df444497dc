# ModelNet40 from scratch, with the WaveCNet paper's schedule. It names no augmentation, so there is none.
base: wavecnet-resnet18
model: {backbone: resnet16_3d}
stage1: {epochs: 80, decay_every: 25}
augment: {flip: false}
log_every: 10
