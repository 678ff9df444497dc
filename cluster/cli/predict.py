"""Classify images or meshes, or find the objects in images. A small image keeps its own resolution."""

import json
import sys
from typing import Any

from cluster import api
from cluster.cli.parser import MODEL_HELP, Parser
from cluster.errors import plain_errors, printable
from cluster.inference.config import PredictionConfig
from cluster.report import console


def main(argv: list[str]) -> None:
    with plain_errors():
        parser = Parser("predict", __doc__, PredictionConfig, example="runs/a new.jpg more-photos/")
        parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
        parser.add_argument("files", nargs="+", metavar="IMAGE", help="an image or a mesh, or a folder of them")
        parser.add_argument("--json", action="store_true", help="print a JSON list, not a table")
        named, values = parser.parse(argv)
        records = api.predict(named.model, named.files, **values)
        if named.json:
            print(json.dumps(records, indent=1))
        elif values.get("csv"):
            console.note(f"Predictions for {len(records):,} files: {values['csv']}")
        elif read := [record for record in records if "error" not in record]:
            has_classes = all(own["predictions"] and "box" not in own["predictions"][0] for own in read)
            (_show_classes if has_classes else _show_objects)(read)
        if failures := [printable(f"error: {own['image']}: {own['error']}") for own in records if "error" in own]:
            sys.exit("\n".join(failures))


def _show_classes(records: list[dict[str, Any]]) -> None:
    rows = [[record["image"], record["resolution"], *map(_named, record["predictions"])] for record in records]
    console.show_table("", ["image", "px", *(f"top {n}" for n in range(1, len(rows[0]) - 1))], rows)


def _show_objects(records: list[dict[str, Any]]) -> None:
    rows = []
    for record in records:
        found = [[_named(own), *own["box"]] for own in record["predictions"]]
        rows += [[record["image"], *cells] for cells in found or [["nothing", *[None] * 4]]]
    console.show_table("", ["image", "object", "left", "top", "right", "bottom"], rows)


def _named(prediction: dict[str, Any]) -> str:
    return f"{prediction['name']} {prediction['probability']:.1%}"
