"""The per-image results, their analysis, and what a report makes of them."""

import csv
import html
import json
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import pacfno
from cluster.config import keys
from cluster.distributed.context import Context
from cluster.evaluation import evaluator
from cluster.evaluation.config import EvaluationConfig
from cluster.evaluation.plan import plan_evaluation
from cluster.report import charts, failures, findings
from cluster.runs import analysis, results
from cluster.runs.predictions import OUTCOME, Spool
from cluster.tasks import accuracy
from cluster.tasks.mirroring import mirror_pairs
from data_shards import prepare, storage
from data_shards.batches import Batch
from tests.making import COLOURS, TINY, class_folders, put, tiny_run
from tests.processes import on_ranks

NAMES = dict(zip(("=1+1", "猫 <i>", 'a, "b"'), COLOURS.values(), strict=True))


def lines(folder):
    return list(csv.DictReader(storage.read(f"{folder}/predictions.csv").decode().splitlines()))


def text_of(report):
    return html.unescape(re.sub(r"<[^>]*>", " ", Path(report).read_text()))


def outcomes_of(labels, predicted, probability=0.5):
    columns = np.broadcast_arrays(np.arange(len(labels)), labels, predicted, probability)
    return np.array(list(zip(*columns, strict=True)), OUTCOME)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two of the validation images lie in the wrong folder."""
    root = class_folders(tmp_path_factory.mktemp("names"), NAMES, train=16, val=12)
    for number in (0, 1):
        (root / f"val/=1+1/{number}.jpg").rename(root / f"val/猫 <i>/stray {number}.jpg")
    return root


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        keys = TINY | {"stage1.epochs": 5, "workers": 1, "data": data, "out": tmp_path_factory.mktemp("run")}
        return pacfno.train("demo", **keys)


def test_training_lists_every_image_and_its_report_shows_the_mistakes(run):
    listed = lines(run.folder)
    assert len(listed) == 36 * len(run.rows) == len({(line["file"], line["resolution"]) for line in listed})
    wrong = [line for line in listed if line["resolution"] == "native" and line["label"] != line["predicted"]]
    assert {(line["file"], line["label"], line["predicted"]) for line in wrong} == {
        (f"val/猫 <i>/stray {number}.jpg", "猫 <i>", "'=1+1") for number in (0, 1)
    }
    (found,) = run.results["analysis"].values()
    by_class = {own["class"]: (own["recall"], own["precision"]) for own in found["classes"]}
    assert by_class == {"=1+1": (100, 100 * 10 / 12), "猫 <i>": (100 * 12 / 14, 100), 'a, "b"': (100, 100)}
    page, text = Path(run.report).read_text(), text_of(run.report)
    assert all(part in text for part in ("right on 94.4%", "Confusion matrix", "val/猫 <i>/stray 1.jpg", "balanced"))
    assert "<i>" not in page and "top-5" not in text


def test_lines_are_the_same_on_any_number_of_ranks_and_add_up_to_the_rows(run, data, tmp_path):
    shards, listed = prepare.open_data(str(data)), []
    for ranks in (1, 3):
        values = {"out": str(tmp_path / str(ranks)), "resolutions": [8, "native"], "attacks": ["fgsm"], "epsilon": 90}
        models = {"a": pacfno.load(run), "b": pacfno.load(run)}
        plan = plan_evaluation(models, keys.build(EvaluationConfig, values), shards, print)
        on_ranks(ranks, evaluator.evaluate, plan)
        listed.append(lines(plan.folder.location))
    chances = [[float(line.pop("probability")) for line in own] for own in listed]
    assert listed[0] == listed[1] and chances[0] == pytest.approx(chances[1], abs=1e-3)
    saved = evaluator.saved_results(plan)
    assert len(listed[0]) == 36 * len(saved["rows"]) == 36 * 8
    for row in saved["rows"]:
        own = [line for line in listed[0] if all(line[key] == str(row[key] or "") for key in results.CONDITION)]
        assert 100 * np.mean([line["label"] == line["predicted"] for line in own]) == pytest.approx(
            row["metrics"]["top1"]
        )
    assert [(own["wins"], own["losses"]) for own in saved["comparisons"]] == [(0, 0)] * 4


def test_an_evaluation_that_dies_between_its_two_files_repeats_no_line(run, data, bucket, tmp_path, monkeypatch):
    options, write = {"data": data, "resolutions": [16], "attacks": ["fgsm", "rfgsm"]}, results.write_results

    def die_once(folder, summary):
        if summary["finished"][-1] == "fgsm":
            monkeypatch.setattr(results, "write_results", write)
            raise KeyboardInterrupt
        write(folder, summary)

    monkeypatch.setattr(results, "write_results", die_once)
    with pytest.raises(KeyboardInterrupt):
        pacfno.evaluate(run, out=f"{bucket}/out", **options)
    pacfno.evaluate(run, out=f"{bucket}/out", **options)
    pacfno.evaluate(run, out=tmp_path, **options)
    assert lines(f"{bucket}/out") == lines(tmp_path) and len(lines(tmp_path)) == 3 * 36


def test_a_changed_file_of_predictions_is_neither_extended_nor_overwritten(run, data, tmp_path):
    pacfno.evaluate(run, data=data, out=tmp_path, resolutions=16)
    file = put(tmp_path / "predictions.csv", "my notes")
    with pytest.raises(pacfno.RunError, match="has been changed; move it away"):
        pacfno.evaluate(run, data=data, out=tmp_path, resolutions=16, attacks="fgsm")
    assert file.read_text() == "my notes"
    file.unlink()
    report = pacfno.evaluate(run, data=data, out=tmp_path, resolutions=16, attacks="fgsm").report
    assert {line["attack"] for line in lines(tmp_path)} == {"fgsm"}
    assert "Accuracy against resolution" not in text_of(report)  # a curve of one point


def test_a_scorer_puts_its_outcomes_aside_and_gives_them_back_in_order():
    logits, labels = torch.randn(300, 7, generator=torch.Generator().manual_seed(0)), torch.arange(300) % 7
    logits[5] = torch.nan
    with Spool() as spool:
        scorers = [accuracy.Accuracy(Context(), spool) for _ in range(2)]
        for positions in torch.arange(300).flip(0).split(2):
            for sign, scorer in zip((1, -1), scorers, strict=True):
                scorer.add(sign * logits[positions], Batch({}, labels[positions], positions))
                assert len(scorer.held) < accuracy.HELD_BATCHES
        for sign, (count, metrics, outcomes) in zip((1, -1), [own.score() for own in scorers], strict=True):
            expected = (sign * logits).argmax(dim=1).index_fill(0, torch.tensor(5), -1)
            assert count == 300 and outcomes["predicted"].tolist() == expected.tolist()
            in_five = ((sign * logits).topk(5).indices == labels[:, None]).any(dim=1)
            assert metrics["top5"] == pytest.approx((in_five.sum() - in_five[5].int()) / 3)
            losses = torch.nn.functional.cross_entropy(sign * logits, labels, reduction="none")
            squares = ((sign * logits).softmax(dim=1) - torch.eye(7)[labels]).square().sum(dim=1)
            assert metrics["loss"] == pytest.approx(losses.nan_to_num(accuracy.MAX_LOSS).mean().item(), abs=1e-3)
            assert metrics["brier"] == pytest.approx(50 * squares.nan_to_num(2).mean().item(), abs=1e-2)


def test_balanced_accuracy_and_calibration_error_by_hand():
    outcomes = outcomes_of([0, 0, 0, 2], [0, 0, 0, 0], [0.9, 0.9, 0.5, 1.0])
    assert analysis.balanced_accuracy(outcomes) == 50
    assert analysis.calibration_error(outcomes) == pytest.approx(100 * (0.2 + 0.5 + 1) / 4)


def test_a_paired_interval_finds_a_gap_that_separate_ones_hide_and_covers_the_truth():
    ours, theirs = np.arange(500) < 415, np.arange(500) < 400
    assert results.wilson_interval(415, 500)[0] < results.wilson_interval(400, 500)[1]
    paired = analysis.paired_difference(ours, theirs)
    assert paired["difference"] == 3 and paired["low"] > 1
    halves = analysis.paired_difference(ours / 2, theirs / 2)  # right in one of two views
    assert (halves["difference"], halves["wins"]) == (1.5, 15) and 0 < halves["low"] < paired["low"]
    condition = {"model": "old", "against": "new", "resolution": "native", "corruption": None, "attack": None}
    verdict = findings.verdicts({"comparisons": [condition | analysis.paired_difference(theirs, ours)]})
    assert verdict.startswith("new is better than old, by 3.0 points")
    draws = np.random.default_rng(0).choice(4, (1000, 200), p=[0.7, 0.08, 0.03, 0.19])  # both, ours, theirs, neither
    intervals = [analysis.paired_difference(own < 2, own % 2 == 0) for own in draws]
    assert 0.93 < np.mean([own["low"] < 5 < own["high"] for own in intervals]) < 0.98


def test_among_a_thousand_classes_the_report_names_the_weak_class_and_the_weak_size():
    labels, classes = np.arange(20_000) % 1000, [f"c{number}" for number in range(1000)]
    sides = np.where(np.arange(20_000) < 2000, 20, 100)
    predicted = np.where((sides == 20) & (labels % 2 == 0), 0, np.where(labels == 7, 9, labels))
    outcomes = outcomes_of(labels, predicted, np.where(labels == 7, 0.99, 0.9))
    found = analysis.analyse(outcomes, classes, [f"{at}.jpg" for at in range(20_000)], sides) | {"resolution": "native"}
    row = results.make_row("m", "native", results.accuracy(20_000, int((labels == predicted).sum()), 0))
    data = {"split": "val", "generated": False, "name": "set", "classes": 1000}
    paragraph = findings.findings({"rows": [row], "data": data, "analysis": {"m": found}}, "m")
    assert "weakest class is “c7”, with a recall of 0% (0 of 20), most often taken for “c9”" in paragraph
    assert "Pictures of 20 px are the weakest, at 50%" in paragraph
    assert failures.confusions("m", found, 1000).rows[0] == ["c7", "c9", "20", "20"]
    assert [own["label"] for own in found["mistakes"]].count("c7") == analysis.MISTAKES_OF_A_PAIR
    assert len(json.dumps(found)) < 200_000 and failures.class_tables("m", found)[0].rows[0][0] == "c7"
    sparse = analysis.analyse(outcomes[:1000], classes, classes, None) | {"resolution": "native"}
    assert not failures.confusions("m", sparse, 1000) and len(failures.class_tables("m", sparse)) == 1


def test_a_chart_numbers_the_names_that_its_font_cannot_draw():
    rows = [results.make_row("m", r, results.accuracy(9, 5, 9)) for r in (16, 32)]
    with warnings.catch_warnings(action="error"):
        figure = charts.accuracy_by_resolution({"Größe Ω ж": rows, "猫": rows, "قطة": rows})
    assert re.findall(r"\[(\d)\] is \W(\w+)", figure.caption) == [("1", "猫"), ("2", "قطة")]


def arrows(root, **counts):
    """Arrows of any colour and place on any ground, beside two shapes that are their own mirror images."""
    random = np.random.default_rng(0)
    arrow = np.array([(-1, 0), (0, -0.8), (0, -0.3), (1, -0.3), (1, 0.3), (0, 0.3), (0, 0.8)])
    outlines = {"left": arrow, "right": arrow * [-1, 1], "up": arrow[:, ::-1], "down": arrow[:, ::-1] * [1, -1]}
    for split, count in counts.items():
        for name, outline in outlines.items():
            for number in range(count):
                ground, colour = (tuple(random.integers(*span, 3).tolist()) for span in ((0, 110), (140, 256)))
                image = Image.new("RGB", (40, 40), ground)
                points = outline * random.uniform(10, 14) + random.uniform(16, 24, 2)
                ImageDraw.Draw(image).polygon(points.ravel().tolist(), colour)
                image.save(put(root / split / name / f"{number}.png", b""))
    return root


def test_the_report_blames_mirroring_for_left_and_right_alone(tmp_path):
    data = arrows(tmp_path / "arrows", train=16, val=24)
    shards, names = prepare.open_data(str(data)), ("left", "right", "up", "down")
    every = [{"label": one, "predicted": other} for one in names for other in names if one != other]
    assert mirror_pairs(every, shards, "val") == [("left", "right")]
    trained = pacfno.train("demo", **TINY | {"stage1.epochs": 8, "workers": 1, "data": data, "out": tmp_path / "run"})
    for report in (trained.report, pacfno.evaluate(trained, data=data, out=tmp_path / "out", resolutions=32).report):
        assert re.search("Mirroring turns “left” into “right”.* costs .*--augment.flip false", text_of(report))


def test_no_real_classes_are_taken_for_mirror_images(real_data):
    for name in ("gtsrb", "pets"):
        shards = prepare.open_data(str(real_data / name))
        every = [
            {"label": one, "predicted": other} for one in shards.classes for other in shards.classes if one < other
        ]
        assert not mirror_pairs(every, shards, "val")


def test_a_resumed_run_that_owes_only_its_model_keeps_its_predictions(shards, tmp_path):
    tiny_run(shards, tmp_path)
    before = [(tmp_path / name).read_bytes() for name in ("predictions.csv", "results.json")]
    (tmp_path / "model.safetensors").unlink()
    tiny_run(shards, tmp_path)
    assert [(tmp_path / name).read_bytes() for name in ("predictions.csv", "results.json")] == before
