"""The manual's examples, run as written."""

import re

import pytest

from cluster import recipes
from tests.making import put
from tests.processes import ROOT
from tune.space import build_distributions, read_ranges


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    ("page", "name", "shape"), [("models.md", "ll", (2, 3, 17, 24)), ("data.md", "batch.views[32]", (256, 3, 32, 32))]
)
def test_python_examples(page, name, shape):
    (code,), scope = blocks(page, "python"), {}
    exec(code, scope)
    assert eval(name, scope).shape == shape


def test_yaml_examples(tmp_path):
    (recipe,), (space,) = blocks("training.md", "yaml"), blocks("sweeps.md", "yaml")
    config = recipes.configure(str(put(tmp_path / "r.yaml", recipe)), {})
    assert config.stage2.epochs == 20
    assert len(build_distributions(read_ranges(str(put(tmp_path / "s.yaml", space))), config)) == 4


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
