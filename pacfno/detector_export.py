"""A detector as an ONNX file, with its resizing and its non-maximum suppression inside.

torchvision's detectors branch on their data, and provide for that only in torch's tracing exporter.
"""

import io
import warnings
from copy import deepcopy
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pacfno.detector import Objects
from pacfno.errors import ModelError
from pacfno.export import TOLERANCE, check_extra, described
from pacfno.model import Model

OUTPUTS = ["boxes", "scores", "labels"]
THRESHOLD = "score_threshold"
OPSET = 17
BOX_TOLERANCE = 0.1  # pixels
LEAST_MATCHED = 0.9  # of the objects: rounding decides which of two boxes with equal scores is suppressed


def export_detector(model: Model) -> tuple[bytes, float]:
    """The file's content, and the largest difference that was seen between its scores and the model's.

    Its input, "images", is float32 (1, 3, height, width) in [0, 1], of any size. Its outputs are the model's.
    It is traced and compared with a score threshold of 0, since a trained detector finds nothing in noise.
    """
    check_extra()
    import onnx
    import onnxruntime

    random, size, zero = torch.Generator().manual_seed(0), model.size, torch.zeros(())
    shapes = ((size, size + size // 4), (size + 37, size - 3), (size // 2, 2 * size))
    example, *probes = (torch.rand(1, 3, *shape, generator=random) for shape in shapes)
    own, traced = _OneImage(model), _OneImage(model)
    traced.detection.transform.resize = traced.resize
    threshold, file = own.scoring.score_thresh, io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            traced,
            (example, zero),
            file,  # type: ignore[arg-type]
            input_names=["images", THRESHOLD],
            output_names=OUTPUTS,
            dynamic_axes={"images": {2: "height", 3: "width"}} | {name: {0: "objects"} for name in OUTPUTS},
            opset_version=OPSET,
            dynamo=False,
        )
        session = onnxruntime.InferenceSession(file.getvalue(), providers=["CPUExecutionProvider"])
        found = (session.run(OUTPUTS, {"images": images.numpy(), THRESHOLD: zero.numpy()}) for images in probes)
        difference = max(map(_difference, found, (own(images, zero) for images in probes)))
    proto = onnx.load_from_string(file.getvalue())
    proto.graph.input.pop()
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.array(threshold, np.float32), THRESHOLD))
    return described(proto, model, size), difference


class _OneImage(nn.Module):
    """A copy of a detector that takes its score threshold as an input."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.detector: Any = deepcopy(model)
        self.eval()

    @property
    def detection(self) -> Any:
        return self.detector.detection

    @property
    def scoring(self) -> Any:
        return getattr(self.detection, "roi_heads", self.detection)

    def resize(self, image: Tensor, target: Objects | None) -> tuple[Tensor, Objects | None]:
        """torchvision's rule in float64. When traced, its own takes float32, which can make a side a pixel shorter."""
        transform, sides = self.detection.transform, torch._shape_as_tensor(image)[1:].double()
        limits = torch.tensor([transform.min_size[-1], transform.max_size], dtype=torch.float64)
        size: Any = (sides * (limits / torch.stack([sides.min(), sides.max()])).min()).long().unbind()
        return F.interpolate(image[None], size, mode="bilinear")[0], target

    def forward(self, images: Tensor, threshold: Tensor) -> tuple[Tensor, ...]:
        self.scoring.score_thresh = threshold
        (found,) = self.detector([images[0]])
        return tuple(found[name] for name in OUTPUTS)


def _difference(exported: list[np.ndarray], expected: tuple[Tensor, ...]) -> float:
    """The largest between the scores of the same objects."""
    (boxes, scores, labels), (own_boxes, own_scores, own_labels) = map(torch.from_numpy, exported), expected
    same = (own_labels[:, None] == labels) & ((own_boxes[:, None] - boxes).abs().amax(dim=2) <= BOX_TOLERANCE)
    gaps = torch.where(same, (own_scores[:, None] - scores).abs(), torch.inf)
    nearest = F.pad(gaps, (0, 1), value=torch.inf).amin(dim=1)
    matched = nearest[nearest <= TOLERANCE]
    if len(matched) < LEAST_MATCHED * max(len(scores), len(own_scores)):
        raise ModelError(
            f"the exported detector finds only {len(matched)} of the model's {len(own_scores)} objects, "
            "so it was not written; upgrade onnxruntime"
        )
    return max(matched.tolist(), default=0.0)
