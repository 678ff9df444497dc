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


def main(argv: list[str]) -> None:
    with plain_errors():
        parser = Parser("export", __doc__, Options, example="runs/a model.onnx")
        parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
        parser.add_argument("out", metavar="OUT.onnx", help="the file to write, local or s3://")
        named, values = parser.parse(argv)
        options, out = keys.build(Options, values), storage.absolute(named.out)
        if not out.endswith(".onnx"):  # which also keeps swapped arguments from overwriting a model
            raise RunError(f"{named.out} should end in .onnx")
        from cluster.runs.models import open_model  # these bring torch, which --help can do without
        from pacfno.export import export_onnx

        model = open_model(named.model)
        size = options.size or model.size
        content, difference = export_onnx(model, size)
        storage.write(out, content)
        console.note(
            f"{out} takes (batch, {', '.join(map(str, model.input_shape(size)))}) in [0, 1]. "
            f"In onnxruntime its logits match to {difference:.1e}."
        )
