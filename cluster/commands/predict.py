"""Classify image files. A large image is cropped as in evaluation; a small one keeps its own resolution."""

import json
import sys
from typing import Any

from pydantic import PositiveInt

from cluster import display, keys
from cluster.errors import plain_errors
from pacfno.config import Section


class Options(Section):
    top: PositiveInt = 3
    """How many classes to give for each image."""


def main(argv: list[str]) -> None:
    with plain_errors():
        parser = keys.Parser("predict", __doc__, Options)
        parser.add_argument("model", metavar="MODEL", help=keys.MODEL_HELP)
        parser.add_argument("images", nargs="+", metavar="IMAGE", help="a file, or a folder of them")
        parser.add_argument("--json", action="store_true", help="print a JSON list, not a table")
        named, values = parser.parse(argv)
        options = keys.build(Options, values)
        from cluster.prediction import list_images, predict  # these bring torch, which --help can do without
        from cluster.stored_models import open_model

        files = list_images(named.images)
        answers = list(predict(open_model(named.model), files, options.top))
        if named.json:
            print(json.dumps(answers, indent=1))
        elif rows := [_row(answer) for answer in answers if "error" not in answer]:
            display.show_table("", ["image", "px", *(f"guess {n}" for n in range(1, len(rows[0]) - 1))], rows)
        failures = [f"error: {answer['image']}: {answer['error']}" for answer in answers if "error" in answer]
        if failures:
            sys.exit("\n".join(failures))


def _row(answer: dict[str, Any]) -> list[str]:
    guesses = (f"{guess['name']} {guess['probability']:.1%}" for guess in answer["predictions"])
    return [answer["image"], str(answer["resolution"]), *guesses]
