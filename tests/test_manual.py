"""The manual's examples, run as written."""

import re
import shlex
from importlib import import_module

import pytest

from cluster.cli.parser import Parser
from cluster.config import keys, recipes
from cluster.evaluation.config import EvaluationConfig
from cluster.tasks import TASKS
from pacfno import COMMANDS
from tests.making import put, tiny_run
from tests.processes import ROOT
from tune.space import build_distributions, read_space

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    ("page", "name", "shape"), [("models.md", "ll", (2, 3, 17, 24)), ("loader.md", "batch.views[32]", (256, 3, 32, 32))]
)
def test_python_examples(page, name, shape):
    code, scope = blocks(page, "python")[0], {}
    exec(code, scope)
    assert eval(name, scope).shape == shape


def test_the_super_resolution_example(colours, shards, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").symlink_to(colours)
    tiny_run(shards, "runs/backbone", **{"model.front": "resize"})
    exec(blocks("models.md", "python")[1], {})
    assert "mine,8," in (tmp_path / "runs/sr/results.csv").read_text()


def test_the_python_functions(colours, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").symlink_to(colours)
    exec(blocks("python.md", "python")[0], scope := {})
    assert {row["attack"] for row in scope["scores"].rows} == {None, "fgsm"} and len(
        scope["record"]["predictions"]
    ) == 1


def test_the_example_of_a_task(shards, tmp_path, monkeypatch):
    exec(blocks("architecture.md", "python")[0], scope := {})
    monkeypatch.setitem(TASKS, "focal", scope["Focal"])
    focal, usual = (tiny_run(shards, tmp_path / str(name), **{"model.task": name}) for name in ("focal", None))
    assert focal.folder.metrics()[0]["loss"] < 0.6 * usual.folder.metrics()[0]["loss"]


def written_commands():
    """Each command in a block, apart from synopses, and each set of options in the tables of experiments."""
    for page in PAGES:
        lines = re.findall(r"^pacfno ([^[\n]*)$", page.read_text().replace("\\\n", ""), re.MULTILINE)
        yield from (shlex.split(line, comments=True) for line in lines)
    for line in re.findall(
        r"^\| (?:Table|Figure|Blur|Its|The|Algo).*", (ROOT / "docs/experiments.md").read_text(), re.M
    ):
        for command, cell in zip(("train --recipe pacfno-resnet18", "evaluate m"), line.split("|")[2:], strict=False):
            yield from (f"{command} {options}".split() for options in re.findall(r"`(--(?!draw)[^`]*)`", cell))


def test_every_command_has_options_that_exist_and_fit(monkeypatch):
    class Parsed(Exception):
        pass

    def only_parse(parser, argv, parse=Parser.parse):
        raise Parsed(*parse(parser, argv))

    monkeypatch.setattr(Parser, "parse", only_parse)
    commands = list(written_commands())
    for name, *words in commands:
        with pytest.raises(Parsed) as parsed:
            import_module(COMMANDS[name].module).main(words)
        named, values = parsed.value.args
        if name == "train":
            recipes.configure("finetune" if named.recipe in (None, "mine.yaml") else named.recipe, values)
        elif name == "evaluate":
            keys.build(EvaluationConfig, values)
    assert len(commands) > 50


def test_yaml_examples(tmp_path):
    (recipe,), (space,) = blocks("training.md", "yaml"), blocks("sweeps.md", "yaml")
    config = recipes.configure(str(put(tmp_path / "r.yaml", recipe)), {})
    assert config.stage2.epochs == 20
    assert len(build_distributions(read_space(str(put(tmp_path / "s.yaml", space)))[0], config)) == 4


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
