"""Write a model as ONNX, with normalisation inside, after running it in onnxruntime and comparing."""

from cluster.cli.parser import MODEL_HELP, Parser
from cluster.config import keys
from cluster.config.training import Resolution
from cluster.errors import RunError, plain_errors
from cluster.report import console
from data_shards import storage
from pacfno.config import Section


class Options(Section):
    size: Resolution | None = None
    """Input size of the exported model; by default the model's own."""
    raw: bool = False
    """Take uint8 (batch, height, width, 3) of any size, and do the preprocessing inside."""
    trust_code: bool = False
    """Let a model file import the backbone or front of your own that it names."""


def main(argv: list[str]) -> None:
    with plain_errors():
        parser = Parser("export", __doc__, Options, example="runs/a model.onnx")
        parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
        parser.add_argument("out", metavar="OUT.onnx", help="the file to write, local or s3://")
        named, values = parser.parse(argv)
        options, out = keys.build(Options, values), storage.absolute(named.out)
        if not out.endswith(".onnx"):  # which also keeps swapped arguments from overwriting a model
            raise RunError(f"{named.out} should end in .onnx")
        if options.raw and options.size:
            raise RunError("a raw file takes images of any size; leave out --size or --raw")
        from cluster.runs.models import open_model  # these bring torch, which --help can do without
        from cluster.tasks.classification import native_view
        from pacfno.detector_export import export_detector
        from pacfno.export import export_onnx, export_raw

        model = open_model(named.model, options.trust_code)
        matched = "logits"
        if model.config.detector:
            if options.raw or options.size:
                raise RunError("an exported detector takes images of any size already; leave out --size and --raw")
            content, difference = export_detector(model)
            takes, matched = "one image, (1, 3, height, width) in [0, 1], of any size", "scores"
        elif options.raw:
            content, difference = export_raw(model, native_view(model).of)
            takes = "RGB as uint8 (batch, height, width, 3), of any size"
        else:
            size = options.size or model.size
            content, difference = export_onnx(model, size)
            takes = f"(batch, {', '.join(map(str, model.input_shape(size)))}) in [0, 1]"
        storage.write(out, content)
        console.note(f"{out} takes {takes}. In onnxruntime its {matched} match to {difference:.1e}.")
