# PAC-FNO before a WaveCNet converted from the pretrained ResNet-18, on ImageNet. Neither paper has this.
# To start from a trained WaveCNet, give its run as model.pretrained.
base: pacfno-resnet18
model: {wavelet: ch2.2}
stage1: {lr: 1.0e-2}  # the converted backbone has much to relearn
