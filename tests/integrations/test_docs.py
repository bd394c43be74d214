"""The manual's snippets run, its links lead somewhere, and its tables match the code."""

import inspect
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from shutil import copytree

import pytest
import torch
from unit.test_imports import LAYERS

import oomguard

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These install or test the project, or have a test of their own that takes longer.
ELSEWHERE = re.compile(r"-m (pip|pytest|benchmarks|softcard|oomguard demo)|tests/real_card.py")
LAUNCHED = re.compile("torchrun|accelerate|run yolo ")  # test_launchers.py runs these
SCRIPT = "import torch\ntorch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()\n"
LOG = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 64.00 MiB. GPU 0 has a total "
    "capacity of 8.00 GiB of which 12.00 MiB is free. Of the allocated memory 7.00 GiB is "
    "allocated by PyTorch, and 20.00 MiB is reserved by PyTorch but unallocated."
)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    return [
        line
        for line in "".join(blocks(page, "sh")).splitlines()
        if not (ELSEWHERE.search(line) or LAUNCHED.search(line))
    ]


def section(name, heading):
    return (ROOT / "docs" / name).read_text().split(f"\n## {heading}\n")[1].split("\n#")[0]


@pytest.mark.parametrize(
    "page",
    [each for each in PAGES if commands(each) or blocks(each, "python")],
    ids=lambda p: p.name,
)
def test_every_snippet_runs(page, tmp_path):
    if "import lightning" in page.read_text():
        pytest.importorskip("lightning")
    copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "yolov5").mkdir()
    files = {"train.py": SCRIPT, "yolov5/train.py": SCRIPT, "train.log": LOG}
    for name, text in (files | {"page.py": "\n".join(blocks(page, "python"))}).items():
        (tmp_path / name).write_text(text)
    programs = {"oomguard": ["-m", "oomguard"], "python": []}
    for program, *arguments in map(shlex.split, ["python page.py", *commands(page)]):
        done = subprocess.run(
            [sys.executable, *programs[program], *arguments],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        assert done.returncode == 0, done.stderr[-3000:]
        if "explain" in arguments:
            shown = blocks(page, "text")[0].splitlines()
            assert all(line.rstrip(". ") in done.stdout for line in shown)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_is_ascii_and_its_links_lead_somewhere(page):
    assert page.read_bytes().isascii()
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("heading", ["Options", "Events", "The summary"])
def test_the_reference_lists_every_field(heading):
    with oomguard.oomguard(micro_batch=1):
        torch.nn.Linear(2, 2)(torch.ones(4, 2))
    names = {
        "Options": inspect.signature(oomguard.oomguard).parameters,
        "Events": vars(oomguard.events()[0]),
        "The summary": vars(oomguard.summary()),
    }
    cells = re.findall(r"^\| (`.*?) \|", section("reference.md", heading), re.MULTILINE)
    assert sorted(re.findall(r"\w+", " ".join(cells))) == sorted(names[heading])


def test_the_diagram_shows_the_layers_in_their_order():
    assert re.findall(r"^_\w+", section("architecture.md", "The layers"), re.MULTILINE) == LAYERS
