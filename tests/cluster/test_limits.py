"""Input past a stated limit is refused in one line, quickly, and within little memory."""

import sys

import pytest

from cluster.cli import evaluate, predict, train
from tests.making import put
from tests.processes import run

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))
FILES = {
    "aliases": (BOMB, "limit of 10,000 values"),
    "merges": (
        "a0: &a0 {x: 1}\n" + "".join(f"a{n}: &a{n} {{<<: [*a{n - 1}, *a{n - 1}]}}\n" for n in range(1, 60)),
        "10,000",
    ),
    "deep": ("model: " + "[" * 30_000 + "]" * 30_000, "limit of 10 levels"),
    "itself": ("model: &m {size: *m}", "contains itself"),
    "large": ("#" * 10**6, "limit of 64 kB"),
    "date": ("seed: 2024-13-01", "put it in quotes"),
}
LINES = {
    "--model.size 1000000": "less than or equal to 2048",
    "--model.branches 2000000000": "less than or equal to 64",
    "--resolutions 1000000": "less than or equal to 4096",
    "--batch_size 2000000000": "less than or equal to 65536",
    "--workers 2000000000": "less than or equal to 4096",
    "--loader.processes 100000": "less than or equal to 256",
    "--stage1.epochs 1e300": "less than or equal to 100000",
}
CAPPED = """
import resource, shlex, sys
from cluster.cli import train
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
for line in sys.argv[1:]:
    try:
        train.main(shlex.split(line))
    except SystemExit as exit:
        print(exit.code)
"""


def test_oversized_recipes_and_options_under_a_cap_on_memory_and_time(tmp_path):
    cases = {f"--recipe {put(tmp_path / name, text)}": words for name, (text, words) in FILES.items()} | LINES
    for number in range(20):
        put(tmp_path / f"{number}.yaml", f"base: {number + 1}.yaml")
    cases[f"--recipe {tmp_path}/0.yaml"] = "more than 16 others"
    for line, words in zip(run(sys.executable, "-c", CAPPED, *cases).splitlines(), cases.values(), strict=True):
        assert line.startswith("error: ") and words in line and len(line) < 300


@pytest.mark.parametrize(
    ("command", "line", "words"),
    [
        (train, "--stage1.min_steps 2000000000", "limit of 999,999,999 steps"),
        (train, "--stage1.epochs 9999 --validate_every 1e-9", "limit of 10,000 validations"),
        (evaluate, "run --resolutions 100000", "less than or equal to 4096"),
    ],
)
def test_other_limits(shards, command, line, words):
    with pytest.raises(SystemExit, match=words):
        command.main([*line.split(), "--data", shards.location, *["--recipe", "demo"] * (command is train)])


@pytest.mark.parametrize("words", [["--data", "/a\x1b[2J\nb"], ["--recipe", "a\x1b[2J\nb"], ["--a\x1b[2J\nb"], None])
def test_an_error_line_escapes_control_characters(words):
    with pytest.raises(SystemExit) as exit:
        train.main(words) if words else predict.main(["/a\x1b[2J\nb", "x.jpg"])
    assert exit.value.code.isprintable() and "a\\x1b[2J\\nb" in exit.value.code
