import csv
import json
import sys

import numpy as np
import pytest
import torch

import pacfno
from cluster.cli import evaluate
from cluster.config import keys
from cluster.evaluation import evaluator
from cluster.evaluation.config import EvaluationConfig
from cluster.evaluation.metrics import ALEXNET_ERRORS, corruption_errors
from cluster.evaluation.plan import plan_evaluation
from cluster.runs.results import accuracy, make_row, wilson_interval
from data_shards import ShardLoader, corruptions, prepare, storage
from data_shards.sources.imagenet_c import CORRUPTIONS
from pacfno.config import ModelConfig
from pacfno.pretrained import fetch_weights, start_model
from tests.making import COLOURS, class_folders, tiny_run
from tests.processes import on_ranks


@pytest.fixture(scope="module")
def run(shards, tmp_path_factory):
    return tiny_run(
        shards, tmp_path_factory.mktemp("runs") / "=colour $x_$ <b>", **{"stage1.epochs": 5}
    ).folder.location


def evaluated(models, data, out, line=""):
    evaluate.main([*map(str, models), "--data", str(data), "--out", str(out), *line.split()])
    return json.loads(storage.read(f"{out}/results.json"))


def top1(results, **condition):
    wanted = {"corruption": None, "attack": None} | condition
    return [
        row["metrics"]["top1"] for row in results["rows"] if all(row[key] == value for key, value in wanted.items())
    ]


def test_models_side_by_side_score_as_they_do_by_hand(run, shards, tmp_path):
    weak = tiny_run(
        shards, tmp_path / "weak", **{"stage2.epochs": 0, "stage1.lr": 1e-5, "model.size": 64}
    ).folder.location
    results = evaluated([run, weak], shards.location, tmp_path / "out")
    assert [row["resolution"] for row in results["rows"]] == [28, 32, "native", 28, 32, 56, 64, "native"]
    (batch,) = ShardLoader(shards, "val", 99, [28, 32, 56, 64]).epoch(0)
    numbered = [row for row in results["rows"] if row["resolution"] != "native"]
    for row, folder in zip(numbered, [run] * 2 + [weak] * 4, strict=True):
        hits = pacfno.load(folder)(batch.views[row["resolution"]] / 255).argmax(dim=1) == batch.targets
        assert (row["count"], row["metrics"]["top1"]) == (21, pytest.approx(100 * hits.float().mean()))
    assert results["models"]["weak"]["parameters"] == sum(p.numel() for p in pacfno.load(weak).parameters())
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;b&gt;" in page and "<b>" not in page and "http" not in page.replace("base64", "").split("<img")[0]
    assert next(csv.DictReader((tmp_path / "out/results.csv").open()))["model"] == "'=colour $x_$ <b>"


def test_classes_are_matched_by_name_and_missing_ones_refused(run, tmp_path):
    fewer = class_folders(tmp_path / "fewer", {name: COLOURS[name] for name in ("green", "red")}, val=3)
    results = evaluated([run], fewer, tmp_path / "a", "--resolutions [16]")
    assert (
        top1(results) == [100] and results["data"]["classes"] == 2 and results["rows"][0]["metrics"]["relative"] == 100
    )
    with pytest.raises(SystemExit, match="lacks 1 of the data's 1 classes, such as 'pink'"):
        evaluated([run], class_folders(tmp_path / "other", {"pink": (9, 9, 9)}, val=1), tmp_path / "b")


def test_corruptions_and_attacks_score_alike_on_any_number_of_ranks(run, shards, tmp_path):
    pytest.importorskip("imagecorruptions")
    values = {
        "corruptions": ["contrast+impulse_noise"],
        "severities": [3, 5],
        "attacks": ["pgd"],
        "epsilon": 90,
        "attack_steps": 2,
    }
    scores = []
    for ranks in (1, 3):
        plan = plan_evaluation(
            {"run": pacfno.load(run)},
            keys.build(EvaluationConfig, values | {"out": str(tmp_path / str(ranks))}),
            shards,
            print,
        )
        on_ranks(ranks, evaluator.evaluate, plan)
        scores.append(evaluator.saved_results(plan))
    assert scores[0]["rows"] == scores[1]["rows"] and {row["count"] for row in scores[1]["rows"]} == {21}
    assert top1(scores[0], attack="pgd")[0] < 100 and not scores[0]["corruption_errors"]
    assert scores[0]["attacks"]["pgd"].items() >= {"epsilon": 90 / 255, "steps": 2, "source": None}.items()


def test_an_interrupted_evaluation_keeps_its_rows_and_carries_on(run, shards, tmp_path, monkeypatch):
    line, passes, real = (
        f"--attacks fgsm rfgsm --denoise --attack_source {tmp_path / 'source'}",
        [],
        evaluator.Evaluator.measure,
    )
    (tmp_path / "source").symlink_to(run)

    def stop_once(self, kind, name):
        passes.append(name)
        if len(passes) == 3:
            raise KeyboardInterrupt
        return real(self, kind, name)

    monkeypatch.setattr(evaluator.Evaluator, "measure", stop_once)
    with pytest.raises(SystemExit, match="130"):
        evaluated([run], shards.location, tmp_path / "out", line)
    assert {row["attack"] for row in json.loads((tmp_path / "out/results.json").read_text())["rows"]} == {None, "fgsm"}
    results = evaluated([run], shards.location, tmp_path / "out", line)
    assert passes == ["clean", "fgsm", "rfgsm", "rfgsm"] and len(results["rows"]) == 5
    with pytest.raises(SystemExit, match=r"epsilon was 4"):
        evaluated([run], shards.location, tmp_path / "out", line + " --epsilon 8")


def test_a_training_run_is_not_overwritten_by_its_evaluation(run, shards):
    with pytest.raises(SystemExit, match="it is from `pacfno train`"):
        evaluated([run], shards.location, run)


def test_published_corruptions_are_read_and_not_cropped(run, colours, tmp_path):
    # Wrong colours in the folders show that they were read, not made.
    class_folders(tmp_path / "c/weather/fog", {"red": COLOURS["blue"]}, **{"1": 2})
    class_folders(tmp_path / "c/weather/fog", {"red": COLOURS["red"]}, **{"2": 2})
    results = evaluated(
        [run],
        colours,
        tmp_path / "a",
        f"--imagenet_c {tmp_path / 'c'} --corruptions fog --severities 1 2 --resolutions 32",
    )
    assert (top1(results, corruption="fog"), results["corruption_source"]) == ([0, 100], "published")
    assert [row["severity"] for row in evaluated([run], tmp_path / "c", tmp_path / "b", "--severities 2")["rows"]] == [
        2,
        2,
    ]
    with pytest.raises(SystemExit, match="no fog/3"):
        evaluated([run], tmp_path / "c", tmp_path / "d")


def test_a_model_and_results_on_s3(run, shards, bucket):
    storage.write(f"{bucket}/run/model.safetensors", storage.read(f"{run}/model.safetensors"))
    assert top1(evaluated([f"{bucket}/run"], shards.location, f"{bucket}/out")) == [100] * 3


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--corruptions fgo", "unknown corruption 'fgo' .did you mean fog"),
        ("--attacks pdg", "unknown attack"),
        ("--corruptions fog", r"pip install 'pacfno\[corruptions\]'"),
    ],
)
def test_mistakes_get_their_cure(run, shards, tmp_path, monkeypatch, line, words):
    corruptions.library.cache_clear()
    monkeypatch.setitem(sys.modules, "imagecorruptions", None)
    with pytest.raises(SystemExit, match=words):
        evaluated([run], shards.location, tmp_path, line)


@pytest.mark.parametrize("name", CORRUPTIONS)
def test_a_corruption_follows_from_its_seed_alone(name):
    pytest.importorskip("imagecorruptions")
    pixels, outcomes = np.random.default_rng(0).integers(60, 200, (48, 48, 3), dtype=np.uint8), []
    for state in (1, 2):
        np.random.seed(state)
        outcomes.append(corruptions.corrupted(pixels, name, 3, seed=0, position=7))
        assert np.random.random() == np.random.RandomState(state).random()
    assert np.array_equal(*outcomes) and outcomes[0].shape == pixels.shape and not np.array_equal(outcomes[0], pixels)


def rows_with(errors, severities=range(1, 6)):
    return [
        make_row("m", 224, accuracy(10**6, round(10**6 * (1 - error - 0.01 * (s - 3))), 0), name, s)
        for name, error in errors.items()
        for s in severities
    ]


def test_mce_arithmetic():
    (alexnet,) = corruption_errors(rows_with(ALEXNET_ERRORS))
    assert [alexnet["mce"], alexnet["noise_mce"], *alexnet["ce"].values()] == pytest.approx([100] * 21)
    (better,) = corruption_errors(rows_with(ALEXNET_ERRORS | {"shot_noise": 0.894468 / 4, "saturate": 0.1}))
    assert (better["mce"], better["noise_mce"]) == pytest.approx((95, 75))
    (partial,) = corruption_errors(rows_with(dict.fromkeys(CORRUPTIONS[:14], 0.5)))
    assert partial["mce"] is None and partial["noise_mce"] == pytest.approx(55.5, abs=0.1)
    assert not corruption_errors(rows_with(ALEXNET_ERRORS, range(1, 5)))


def test_the_interval_is_wilsons():
    from scipy.stats import binomtest

    for hits, count in ((0, 7), (274, 400), (21, 21)):
        expected = binomtest(hits, count).proportion_ci(method="wilson")
        assert wilson_interval(hits, count) == pytest.approx((100 * expected.low, 100 * expected.high), abs=1e-4)


@pytest.mark.slow
def test_the_known_answers_on_imagenet(real_data, published_resnet18, tmp_path):
    results = evaluated([published_resnet18], real_data / "imagenet-val", tmp_path)
    assert top1(results) == pytest.approx([20.5, 24.3, 49.0, 52.8, 64.5, 65.3, 68.5, 68.5], abs=1.5)
    assert {row["count"] for row in results["rows"]} == {400}


@pytest.mark.parametrize(("stages", "branches"), [(1, 1), (1, 2), (2, 4)])
def test_an_untrained_front_answers_as_resize_does(real_data, published_resnet18, stages, branches):
    shards = prepare.open_data(str(real_data / "imagenette"))
    configs = (ModelConfig(front="resize"), ModelConfig(stages=stages, branches=branches))
    resize, ours = (start_model(config, shards.classes, fetch_weights(config)).model.eval() for config in configs)
    with torch.no_grad():
        for view in next(ShardLoader(shards, "val", 8, [32, 224]).epoch(0)).views.values():
            torch.testing.assert_close(ours(view / 255), resize(view / 255), atol=1e-3, rtol=0)
