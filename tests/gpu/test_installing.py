"""oomguard as pip builds it, away from the checkout: with a compiler, and with none."""

import os
import shutil
import subprocess
import sys

import pytest

from cards import TESTS, python
from sampling import in_turn

pytest.importorskip("build")
JOB = """
import sys
sys.path[:0] = sys.argv[1:]
import torch, oomguard, cards, parts
from oomguard.cli import main

def train(guard):
    model = parts.build(lambda: parts.mlp(width=64, depth=24)).cuda()
    with guard():
        model(torch.randn(64, 512, 8).cuda()).square().mean().backward()
    return cards.flat(each.grad for each in model.parameters())

assert oomguard.__file__.startswith(sys.argv[1])
expected, peak = cards.peak_of(lambda: train(cards.nullcontext))
with cards.refusing(peak / 2):
    assert cards.error(train(oomguard.oomguard), expected) < 1e-5
    assert oomguard.events()[0].plan == "split"
    try:
        with oomguard.oomguard(wait=0):
            print("spilled:", cards.on_host(torch.empty(peak, dtype=torch.uint8, device="cuda")))
    except oomguard.OOMGuardError as error:
        print(error)
main(["doctor"])
"""


def install(folder, **environment):
    """Go by way of a source archive, which so has to hold the C++ file."""
    clone, ignored = folder / "clone", shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(TESTS.parent / "oomguard", clone / "oomguard", ignore=ignored)
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(TESTS.parent / name, clone)
    command = [sys.executable, "-m", "build", "--outdir", folder, clone]
    subprocess.run(command, env=os.environ | environment, check=True)
    shutil.unpack_archive(next(folder.glob("*.whl")), folder / "installed", "zip")
    assert (folder / "installed" / "oomguard" / "py.typed").exists()
    return clone, folder / "installed"


def test_a_wheel_splits_and_spills_and_so_does_the_clone_that_it_came_from(tmp_path):
    clone, installed = install(tmp_path)
    for path in ([installed], [clone, installed]):
        printed = python(JOB, *path, cwd=tmp_path)
        assert "spilled: True" in printed and "host memory is active." in printed


@in_turn
def test_without_a_compiler_it_installs_and_splits_and_says_what_is_missing(tmp_path):
    _, installed = install(tmp_path, CC="no-such-compiler", CXX="no-such-compiler")
    # The checkout is on the path too, and would lend its build to an identical source.
    with open(installed / "oomguard" / "_fallback" / "allocator.cpp", "a") as source:
        source.write("\n")
    printed = python(JOB, installed, cwd=tmp_path)
    assert printed.count("Install g++") == 2 and "NOT active" in printed
