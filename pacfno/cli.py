"""The `pacfno` command: a table from name to module. A module is imported only when its command runs."""

import argparse
import atexit
import gc
import sys
from importlib import import_module
from importlib.metadata import version

COMMANDS = {
    "train": ("cluster.train", "train a model; with no options, a small demo"),
    "sweep": ("tune.sweep", "search for a better configuration"),
    "evaluate": ("cluster.cli.evaluate", "measure models by resolution, under corruptions and under attacks"),
    "predict": ("cluster.cli.predict", "classify files, or find the objects in them"),
    "export": ("cluster.cli.export", "write a model as ONNX"),
    "shard": ("cluster.cli.shard", "write a data set as WebDataset shards"),
    "inspect": ("cluster.cli.inspect", "describe a data set, and check it"),
}


def tune_gc() -> None:
    """The garbage collector would spend a second on torch's modules: during the imports, and again at exit."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="pacfno",
        description="Train image classifiers that stay accurate on small, noisy and weather-beaten pictures.",
        epilog="`pacfno COMMAND --help` lists a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"pacfno {version('pacfno')}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    module, _ = COMMANDS[parser.parse_args(sys.argv[1:2] or ["--help"]).command]
    tune_gc()
    import_module(module).main(sys.argv[2:])
