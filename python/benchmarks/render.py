"""Renders docs/performance/results.json into tables and plots. It needs no GPU or PyTorch.

A region of a page lies between <!-- NAME --> and <!-- /NAME -->. One without results is left alone.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Mapping
from pathlib import Path

import regions
import results

RESULTS = Path("docs/performance/results.json")
PAGES = ("README.md", "docs/performance.md")
REGION = re.compile(r"^(<!-- (\w+) -->\n).*?^(<!-- /\2 -->)$", re.DOTALL | re.MULTILINE)


def rendered(root: Path, suites: Mapping[str, results.Suite]) -> dict[Path, str]:
    """What each page and plot under `root` should hold."""
    texts = regions.texts(suites)

    def fill(found: re.Match[str]) -> str:
        return f"{found[1]}{texts.pop(found[2])}\n\n{found[3]}" if found[2] in texts else found[0]

    files = {root / page: REGION.sub(fill, (root / page).read_text("utf-8")) for page in PAGES}
    if texts:
        raise ValueError(f"no page has a region for: {', '.join(texts)}")
    plots = regions.plots(suites)
    return files | {root / RESULTS.with_name(f"{name}.svg"): text for name, text in plots.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files",
        nargs="*",
        type=Path,
        help="of measure.py, whose finished suites are taken in first",
    )
    parser.add_argument("--root", type=Path, default=Path(__file__).parents[2], help="of the tree")
    options = parser.parse_args()
    kept = options.root / RESULTS
    suites = results.load(kept) if kept.exists() else {}
    for path in options.files:
        if not path.is_file():
            parser.error(f"{path} is no file")
        for name, suite in results.load(path).items():
            if suite.finished:
                suites[name] = suite.without_baselines()
            else:
                print(f"{path}: {name} is left out, since it did not finish")
    if not suites:
        parser.error(f"{kept} has no results, and no file that was given has a finished suite")

    files = rendered(options.root, suites)
    kept.parent.mkdir(exist_ok=True)
    results.save(suites, kept)
    for path, text in files.items():
        path.write_text(text, encoding="utf-8")
    print(f"rendered {', '.join(suites)}")
    if missing := [name for name in regions.OF_SUITES if name not in suites]:
        print(f"without results, so say by hand where their text is from: {', '.join(missing)}")


if __name__ == "__main__":
    main()
