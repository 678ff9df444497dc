# COCO, with the WaveCNet paper's 12 epochs and its rate for RetinaNet.
base: wavecnet-faster-rcnn
model: {detector: retinanet}
stage2: {lr: 0.01}
