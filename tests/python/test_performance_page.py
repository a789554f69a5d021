"""The performance page is what python/benchmarks/render.py makes of the committed results."""

import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).parents[2]
BENCHMARKS = ROOT / "python/benchmarks"
sys.path.append(str(BENCHMARKS))

import regions
import render
import results


@pytest.fixture
def tree(tmp_path):
    """A copy of the pages, without results."""
    (tmp_path / "docs").mkdir()
    for page in render.PAGES:
        shutil.copy(ROOT / page, tmp_path / page)
    return tmp_path


def run_render(tree, **suites):
    results.save(suites, tree / "new.json")
    command = [sys.executable, BENCHMARKS / "render.py", "--root", tree, tree / "new.json"]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def synthetic(finished=True):
    """flashgen is twice as fast as cuDNN at n=1k, and just slower at n=4k."""
    rows = [
        results.Row(
            "forward",
            {"n": n, "d": 64, "causal": False, "dv": 0},
            {"flashgen": 100, "cudnn": theirs, "mine": 50},
            flops=4e10,
        )
        for n, theirs in ((1024, 200), (4096, 99.8))
    ]
    return results.Suite("Imaginary GPU", {"cuDNN": "9"}, 120, ["mine"], finished, rows)


@pytest.mark.skipif(not (ROOT / render.RESULTS).exists(), reason="no results are committed")
def test_pages_and_plots_match_the_results():
    suites = results.load(ROOT / render.RESULTS)
    assert all(suite.finished and not suite.baselines for suite in suites.values())
    files = render.rendered(ROOT, suites)
    for path, text in files.items():
        assert path.read_text("utf-8") == text, f"run render.py, which rewrites {path}"
    assert set((ROOT / render.RESULTS).parent.glob("*.svg")) <= set(files)


def test_every_suite_has_one_region():
    text = "".join((ROOT / page).read_text("utf-8") for page in render.PAGES)
    names = [found[2] for found in render.REGION.finditer(text)]
    assert names == ["headline", "hardware", *regions.OF_SUITES]


def test_a_loss_is_shown_and_other_regions_stay(tree):
    page = tree / "docs/performance.md"
    rest = page.read_text("utf-8").partition("<!-- /forward -->")[2]
    assert run_render(tree, forward=synthetic()).returncode == 0
    text = page.read_text("utf-8").replace(regions.TIMES, "x")
    assert "| Forward | 1.41x | **0.998x** (d=64, n=4k) | 2.00x | 1 of 2 |" in text
    assert "| 64 | no | 400 / 200 | 400 / 401 |" in text
    assert "On an Imaginary GPU, with cuDNN 9:" in text
    assert page.read_text("utf-8").endswith(rest)
    assert "mine" not in (tree / render.RESULTS).read_text()
    assert ElementTree.parse(tree / "docs/performance/forward.svg").getroot().tag.endswith("svg")


def test_an_unfinished_suite_changes_nothing(tree):
    assert run_render(tree, forward=synthetic(finished=False)).returncode == 2
    run_render(tree, forward=synthetic())
    files = [*tree.glob("*.md"), *tree.glob("docs/**/*.*")]
    before = [path.read_bytes() for path in files]
    cut_off = synthetic(finished=False)
    del cut_off.rows[1:]
    assert "forward is left out" in run_render(tree, forward=cut_off).stdout
    assert [path.read_bytes() for path in files] == before


def test_off_grid_problems_span_their_ranges():
    pytest.importorskip("torch")
    import offgrid

    for seed in range(20):
        models, batches, lengths = zip(*offgrid.problems(seed=seed), strict=True)
        assert len(lengths) == 30
        assert set(models) == set(offgrid.MODELS)
        assert (min(batches), max(batches)) == (1, 64)
        assert (min(lengths), max(lengths)) == (200, 32767)
        assert all(n % 16 for n in lengths)
