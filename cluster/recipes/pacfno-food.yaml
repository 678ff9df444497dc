# Food-101, with the PAC-FNO paper's Table 10. Give a run of fine-grained-backbone as model.pretrained.
base: pacfno-convnext-tiny
model: {stages: 1, branches: 2}
stage1: {lr: 1.0e-3}
stage2: {lr: 1.0e-6}
