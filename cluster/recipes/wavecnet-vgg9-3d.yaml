# ModelNet40 from scratch, with the wavelet that the WaveCNet paper finds best for this network.
base: wavecnet-resnet16-3d
model: {backbone: vgg9_3d, wavelet: ch5.5}
