# Stanford Cars, with the PAC-FNO paper's Table 10, and the optimiser and augmentation that its authors use for it.
# Give a run of fine-grained-backbone as model.pretrained.
base: fine-grained-backbone
model: {front: pacfno, stages: 2, branches: 4}
stage1: {epochs: 90, backbone_lr: null}
stage2: {epochs: 90, lr: 1.0e-6, warmup: 0.05}
