"""A model as an ONNX file, which is run and compared before it is handed over."""

import json
import logging
import warnings
from importlib.util import find_spec

import torch

from pacfno.errors import ModelError
from pacfno.model import Model

TOLERANCE = 1e-3


def export_onnx(model: Model, size: int) -> tuple[bytes, float]:
    """The file's content, and the largest difference that was seen between its logits and the model's.

    Its input, "images", is float32 (batch, 3, size, size) in [0, 1], or a batch of grids, for any batch.
    Its output is "logits". The class names are in its metadata.
    """
    if model.config.detector:
        raise ModelError("only classifiers can be exported; run a detector with `pacfno predict` or `pacfno.load`")
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise ModelError("export needs an extra; run `pip install 'pacfno[export]'`")
    import onnxruntime

    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    random = torch.Generator().manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            model.eval(),
            (torch.rand(2, *model.input_shape(size), generator=random),),
            input_names=["images"],
            output_names=["logits"],
            dynamic_shapes=[{0: torch.export.Dim("batch")}],
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.model.metadata_props["classes"] = json.dumps(model.classes)
    content = program.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    differences = []
    for batch in (1, 3):
        images = torch.rand(batch, *model.input_shape(size), generator=random)
        with torch.no_grad():
            differences.append(
                (torch.from_numpy(session.run(None, {"images": images.numpy()})[0]) - model(images)).abs().max()
            )
    difference = float(torch.stack(differences).max())
    if not difference <= TOLERANCE:
        raise ModelError(
            f"the exported model's logits differ by {difference:.2g}, over {TOLERANCE}, so it was not written"
        )
    return content, difference
