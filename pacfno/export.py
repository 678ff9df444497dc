"""A model as an ONNX file, which is run and compared before it is handed over."""

import json
import logging
import warnings
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from pacfno.any_size import AnySize
from pacfno.errors import ModelError
from pacfno.model import Classifier, Model

TOLERANCE = 1e-3
PIXEL_TOLERANCE = 1  # levels of 255, on average, between onnxruntime's resizing and torch's

# `Preprocessing` in ONNX's text syntax. Round goes to the even number, as Python's does.
PREPROCESSING = """
<ir_version: {ir_version}, opset_import: ["": {opset}]>
preprocessing (uint8[batch, height, width, 3] images) => (float[batch, 3, side, side] pixels)
<int64[1] size = {{{size}}}, int64[1] length = {{{length}}}, int64[1] resized_from = {{{resized_from}}},
 int64[2] axes = {{2, 3}}, double kept = {{{kept}}}, double half = {{0.5}}, float white = {{255}}>
{{
    sides = Shape<start = 1, end = 3>(images)
    short = ReduceMin(sides)
    is_resized = GreaterOrEqual(short, resized_from)
    lengthened = Mul(sides, length)
    scaled = Div(lengthened, {divisor})
    new_sides = Where(is_resized, scaled, sides)
    planar = Transpose<perm = [0, 3, 1, 2]>(images)
    leading = Shape<end = 2>(planar)
    new_shape = Concat<axis = 0>(leading, new_sides)
    resized = Resize<mode = "{mode}", antialias = 1, exclude_outside = 1, cubic_coeff_a = -0.5>(planar, , , new_shape)

    real_short = CastLike(short, half)
    real_side = Mul(real_short, kept)
    round_side = Round(real_side)
    own_side = CastLike(round_side, size)
    small_side = Min(own_side, size)
    crop_side = Where(is_resized, size, small_side)
    margins = Sub(new_sides, crop_side)
    real_margins = CastLike(margins, half)
    real_starts = Mul(real_margins, half)
    round_starts = Round(real_starts)
    starts = CastLike(round_starts, size)
    ends = Add(starts, crop_side)
    cropped = Slice(resized, starts, ends, axes)
    levels = CastLike(cropped, white)
    pixels = Div(levels, white)
}}
"""


def export_onnx(model: Model, size: int) -> tuple[bytes, float]:
    """The file's content, and the largest difference that was seen between its logits and the model's.

    Its input, "images", is float32 (batch, 3, size, size) in [0, 1], or a batch of grids, for any batch.
    Its output is "logits". The class names and the preprocessing are in its metadata.
    """
    check_extra()
    random = torch.Generator().manual_seed(0)
    example, *probes = (torch.rand(batch, *model.input_shape(size), generator=random) for batch in (2, 1, 3))
    content = described(_traced(model.eval(), example, "images", {0: torch.export.Dim("batch")}), model, size)
    run = _runner(content)
    return content, _largest_difference(model, ((run(images), images) for images in probes))


def export_raw(model: Model, preprocess: Callable[[Tensor], Tensor]) -> tuple[bytes, float]:
    """The same for a file whose "images" are uint8 (batch, height, width, 3), of any size.

    `preprocess` is the model's rule as `predict` applies it to uint8 (3, h, w), and is what the file is compared with.
    """
    check_extra()
    if not isinstance(model, Classifier) or model.config.kind != "images":
        raise ModelError(f"--raw is for images, and this model takes {model.config.kind}; leave it out")
    if model.config.front == "afno":  # tracing it with a symbolic side takes too long
        raise ModelError("the afno front cannot be exported for any size; export each size with --size")
    import onnx

    size, free = model.size, torch.export.Dim.DYNAMIC
    if model.preprocessing.small == "enlarge":
        network = _traced(model.eval(), torch.zeros(2, 3, size, size), "inputs", {0: free})
    else:
        network = _traced(AnySize(model), torch.zeros(2, 3, size - 1, size - 1), "inputs", {0: free, 2: free, 3: free})
    rule = _preprocessing_graph(model, network)
    merged = onnx.compose.merge_models(rule, network, [(rule.graph.output[0].name, "inputs")])
    merged.graph.output[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    content = described(merged, model, size, raw=True)

    random, prepare, run, pairs = (
        torch.Generator().manual_seed(0),
        _runner(rule.SerializeToString()),
        _runner(content),
        [],
    )
    for shape in ((1, 5, 8), (3, size // 2 + 3, size // 2), (1, size, size + 3), (1, 2 * size + 1, 3 * size)):
        images = torch.randint(256, (*shape, 3), generator=random, dtype=torch.uint8)
        pixels, expected = prepare(images), torch.stack([preprocess(own.permute(2, 0, 1)) for own in images])
        if pixels.shape != expected.shape or (255 * pixels - expected).abs().mean() > PIXEL_TOLERANCE:
            raise ModelError("onnxruntime resizes otherwise than torch, so nothing was written; upgrade onnxruntime")
        pairs.append((run(images), pixels))
    return content, _largest_difference(model.eval(), pairs)


def check_extra() -> None:
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise ModelError("export needs an extra; run `pip install 'pacfno[export]'`")


def _traced(module: nn.Module, example: Tensor, name: str, dynamic: dict[int, Any]) -> Any:
    for logger in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            (example,),
            input_names=[name],
            output_names=["logits"],
            dynamic_shapes=[dynamic],
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program.model_proto


def _preprocessing_graph(model: Model, network: Any) -> Any:
    import onnx

    rule, size = model.preprocessing, model.size
    text = PREPROCESSING.format(
        ir_version=network.ir_version,
        opset=next(own.version for own in network.opset_import if not own.domain),
        size=size,
        length=int(size / rule.crop_fraction),
        resized_from=rule.resized_from(size),
        kept=rule.kept,
        divisor="sides" if rule.squash else "short",
        mode={"bilinear": "linear", "bicubic": "cubic"}[rule.interpolation],
    )
    return onnx.compose.add_prefix(onnx.parser.parse_model(text), "preprocessing/", rename_inputs=False)


def described(proto: Any, model: Model, size: int, raw: bool = False) -> bytes:
    """The file's content, with what its user needs to know in the metadata."""
    proto.metadata_props.add(key="classes", value=json.dumps(model.classes))
    if model.config.kind == "images":
        rule = {"size": size, **model.preprocessing.model_dump(), "white_level": model.white_level, "in_graph": raw}
        proto.metadata_props.add(key="preprocessing", value=json.dumps(rule))
    return bytes(proto.SerializeToString())


def _runner(content: bytes) -> Callable[[Tensor], Tensor]:
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


@torch.no_grad()
def _largest_difference(model: Model, pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """`pairs` are the file's logits, and the images for which the model must give the same."""
    difference = float(torch.stack([(logits - model(images)).abs().max() for logits, images in pairs]).max())
    if not difference <= TOLERANCE:
        raise ModelError(
            f"the exported model's logits differ by {difference:.2g}, over {TOLERANCE}, so it was not written"
        )
    return difference
