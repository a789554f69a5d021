"""Includes point one way, between the top folders and between the folders inside them."""

import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = "runtime", "gen", "autotune", "cli"  # each may use those before it


def includes():
    """Pairs of a source and a header of the project's, by their paths from the root."""
    for path in (path for layer in LAYERS for path in (ROOT / layer).rglob("*.[ch]")):
        for name in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE):
            folders = ROOT, ROOT / "runtime/include", path.parent
            header = next(folder / name for folder in folders if (folder / name).exists())
            yield path.relative_to(ROOT), header.resolve().relative_to(ROOT.resolve())


def part(path):
    """Its folder. A file that lies beside folders is a part of its own, with its header."""
    return "cli" if path.parts[0] == "cli" else "/".join(path.with_suffix("").parts[:2])


def test_no_layer_includes_a_later_one():
    pairs = list(includes())
    assert {source.parts[0] for source, _ in pairs} == set(LAYERS)
    depth = {path: LAYERS.index(path.parts[0]) for pair in pairs for path in pair}
    assert [f"{a} includes {b}" for a, b in pairs if depth[b] > depth[a]] == []


def test_the_parts_include_each_other_in_no_circle():
    graph = graphlib.TopologicalSorter()
    for source, header in includes():
        if part(source) != part(header):
            graph.add(part(source), part(header))
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        pytest.fail(" is included by ".join(error.args[1]))
