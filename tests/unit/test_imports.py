"""Imports point one way."""

import ast
import graphlib
import re
from pathlib import Path

import oomguard

ROOT = Path(oomguard.__file__).parent
# Each may import those after it. docs/architecture.md shows the same order.
LAYERS = [
    *(
        "_job",
        "_guard",
        "_plans",
        "_memory",
        "_options",
        "_report",
        "_device",
        "_patches",
        "_fallback",
    ),
    *("_tree", "_torch_private", "_errors", "_machine", "_diagnosis", "_sizes", "_weak"),
]
PUBLIC = {"__init__", "__main__", "cli", "lightning", "yolov5", "testing"}


def _imports():
    """Return each module, as the parts of its path, with the modules that it imports."""
    found = {path.relative_to(ROOT).with_suffix("").parts: set() for path in ROOT.rglob("*.py")}
    for module, imported in found.items():
        source = ROOT.joinpath(*module).with_suffix(".py").read_text()
        for node in ast.walk(ast.parse(re.sub(r"if TYPE_CHECKING:(\n    from .*)+", "", source))):
            if isinstance(node, ast.ImportFrom) and node.level:
                home = (*module[: -node.level], *filter(None, (node.module or "").split(".")))
                for path in (home, *((*home, name.name) for name in node.names)):
                    imported |= {path, (*path, "__init__")} & found.keys()
        # A package's own parts are imported by way of it.
        imported -= {(*module[:depth], "__init__") for depth in range(len(module))}
    return found


def _layer(module):
    return -1 if module[0] in PUBLIC else LAYERS.index(module[0])


def test_no_module_imports_a_layer_above_it_or_itself_in_a_circle():
    imports = _imports()
    assert ("_plans", "planner") in imports["_guard", "model_call"]
    assert [(a, b) for a in imports for b in imports[a] if _layer(b) < _layer(a)] == []
    graphlib.TopologicalSorter(imports).prepare()


def test_the_planner_is_pure_logic():
    source = (ROOT / "_plans" / "planner.py").read_text()
    assert not _imports()["_plans", "planner"] and not re.search("torch|import time", source)
