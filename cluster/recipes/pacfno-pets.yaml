# Oxford-IIIT Pets, with the PAC-FNO paper's Table 10. Give a run of fine-grained-backbone as model.pretrained.
base: pacfno-food
model: {stages: 2}
stage2: {lr: 1.0e-5}
