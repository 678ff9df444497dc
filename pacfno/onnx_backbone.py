"""A classifier's backbone in onnxruntime, which folds its norms and fuses its activations, for inference on a CPU."""

import io
import warnings
from concurrent.futures import Executor
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from pacfno.export import TOLERANCE
from pacfno.model import Classifier, Model
from pacfno.parts import is_part


class OnnxBackbone(nn.Module):
    """Each of the pool's threads takes one image at a time, whose feature maps then stay in its core's cache."""

    def __init__(self, backbone: nn.Module, example: Tensor, pool: Executor) -> None:
        import onnxruntime

        super().__init__()
        file, options = io.BytesIO(), onnxruntime.SessionOptions()
        with warnings.catch_warnings(action="ignore"):  # the tracing exporter takes a tenth of the other's time
            torch.onnx.export(backbone, (example,), file, input_names=["image"], dynamo=False)  # type: ignore[arg-type]
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(file.getvalue(), options, providers=["CPUExecutionProvider"])
        self.pool = pool

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.pool.map(lambda image: self.session.run(None, {"image": image.numpy()}), images.split(1))
        return torch.cat([torch.from_numpy(logits) for (logits,) in outputs])


@torch.no_grad()
def fastest_backbone(model: Model, pool: Executor) -> nn.Module:
    """The model's own, unless onnxruntime is installed and gives the same logits. Users' own code is not traced."""
    config, installed = model.config, find_spec("onnx") and find_spec("onnxruntime")
    if not (installed and isinstance(model, Classifier)) or is_part(config.backbone) or is_part(config.front):
        return model.backbone
    images = torch.rand(2, *model.input_shape(model.size), generator=torch.Generator().manual_seed(0))
    example, probe = model.backbone_input(images).split(1)
    try:
        backbone = OnnxBackbone(model.backbone, example, pool)
        agrees = (backbone(probe) - model.backbone(probe)).abs().max() <= TOLERANCE
    except Exception:  # an operator that either library lacks; onnxruntime's errors have no narrower base
        return model.backbone
    return backbone if agrees else model.backbone
