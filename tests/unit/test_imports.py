"""Imports point one way."""

import ast
import graphlib
from pathlib import Path

import oomguard

ROOT = Path(oomguard.__file__).parent
# Each may import those after it. All other modules are the base, and import none of these.
LAYERS = [
    {"__init__", "__main__", "cli", "lightning", "yolov5", "testing"},
    {"_accumulate", "_install"},
    {"_guard"},
    {"_plans"},
    {"_tape"},
    {"_ops"},
    {"_planner"},
]


def _imports():
    """Return each module, as the parts of its path, with the modules that it imports."""
    found = {path.relative_to(ROOT).with_suffix("").parts: set() for path in ROOT.rglob("*.py")}
    for module, imported in found.items():
        for node in ast.walk(ast.parse(ROOT.joinpath(*module).with_suffix(".py").read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                home = (*module[: -node.level], *filter(None, (node.module or "").split(".")))
                imported |= {home, *((*home, name.name) for name in node.names)} & found.keys()
    return found


def _layer(module):
    return next((depth for depth, names in enumerate(LAYERS) if module[0] in names), len(LAYERS))


def test_no_module_imports_a_layer_above_it_or_itself_in_a_circle():
    imports = _imports()
    assert ("_plans", "split") in imports["_guard", "recovery"]
    assert [(a, b) for a in imports for b in imports[a] if _layer(b) < _layer(a)] == []
    graphlib.TopologicalSorter(imports).prepare()


def test_the_planner_is_pure_logic():
    planner = {module: found for module, found in _imports().items() if module[0] == "_planner"}
    assert {each[0] for found in planner.values() for each in found} == {"_planner"}
    assert not any("torch" in path.read_text() for path in (ROOT / "_planner").glob("*.py"))
