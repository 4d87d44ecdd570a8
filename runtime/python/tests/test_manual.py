"""Runs each example of the manual as a program of its own."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# `check` copies the manual beside the tests.
MANUAL = ROOT / "python.md" if (ROOT / "python.md").exists() else ROOT / "../../docs/python.md"


def example(heading):
    section = MANUAL.read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    return "\n".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL))


@pytest.mark.parametrize(
    ("heading", "printed"),
    [
        ("Arrays", "4194304"),
        ("Lending arrays to a device", "[0. 1. 4.]"),
        ("Files and system calls", "[0 1 2]"),
        ("Models larger than the GPU", "evictions="),
        ("DataLoader", "1000 rows"),
    ],
)
def test_an_example_prints_what_it_says(run, heading, printed):
    assert printed in run(example(heading))
