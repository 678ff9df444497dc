# ImageNet, with the rates of the PAC-FNO paper's Table 9, and the optimiser and schedule of its authors' commands.
batch_size: 128
model: {backbone: resnet18.tv_in1k, stages: 1, branches: 2}
stage1: {epochs: 90, lr: 1.0e-3, warmup: 0, decay: step, decay_every: 20}
stage2: {epochs: 90, lr: 1.0e-6, warmup: 0, decay: step, decay_every: 10}
optimizer: {name: sgd, weight_decay: 1.0e-4, decay_norms: true}
validate_every: 5
log_every: 50
retries: 20
