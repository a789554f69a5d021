"""What the benchmarks measure, and the JSON file that carries it from measure.py to render.py."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class Row:
    """One problem, and each candidate's figures for it."""

    kind: str
    case: dict[str, Any]
    microseconds: dict[str, float] = dataclasses.field(default_factory=dict)
    flops: float = 0
    moved_bytes: dict[str, float] = dataclasses.field(default_factory=dict)
    peak_bytes: dict[str, float] = dataclasses.field(default_factory=dict)
    errors: dict[str, float] = dataclasses.field(default_factory=dict)  # relative

    def tflops(self, who: str) -> float:
        return self.flops / self.microseconds[who] / 1e6

    def terabytes_per_second(self, who: str) -> float:
        return self.moved_bytes[who] / self.microseconds[who] / 1e6

    def speed(self, who: str, over: str) -> float:
        """More than 1 if `who` is the faster."""
        return self.microseconds[over] / self.microseconds[who]


@dataclasses.dataclass
class Suite:
    """The rows behind one region of docs/performance.md, and how they were measured."""

    gpu: str
    versions: dict[str, str]
    phase_ms: float  # 0: it times no graphs
    baselines: list[str] = dataclasses.field(default_factory=list)
    finished: bool = False
    rows: list[Row] = dataclasses.field(default_factory=list)

    def of(self, kind: str) -> list[Row]:
        return [row for row in self.rows if row.kind == kind]

    def without_baselines(self) -> Suite:
        def stripped(row: Row) -> Row:
            kept = {who: t for who, t in row.microseconds.items() if who not in self.baselines}
            return dataclasses.replace(row, microseconds=kept)

        return dataclasses.replace(self, baselines=[], rows=[stripped(row) for row in self.rows])


def _row_text(row: Row) -> str:
    times = {who: round(time, 3) for who, time in row.microseconds.items()}
    fields = dataclasses.asdict(row) | {"microseconds": times}
    return json.dumps({key: value for key, value in fields.items() if value or key == "case"})


def _suite_text(name: str, suite: Suite) -> str:
    head = json.dumps({key: value for key, value in vars(suite).items() if key != "rows"})
    rows = ",\n".join(f"  {_row_text(row)}" for row in suite.rows)
    return f'"{name}": {head[:-1]}, "rows": [\n{rows}]}}'


def save(suites: Mapping[str, Suite], path: Path) -> None:
    """Writes a line for each row. The file is whole even if the process is killed meanwhile."""
    text = ",\n".join(_suite_text(name, suites[name]) for name in sorted(suites))
    draft = path.with_name(f"{path.name}.new")
    draft.write_text(f"{{\n{text}\n}}\n", encoding="utf-8")
    draft.replace(path)


def load(path: Path) -> dict[str, Suite]:
    return {
        name: Suite(**{**fields, "rows": [Row(**row) for row in fields["rows"]]})
        for name, fields in json.loads(path.read_text(encoding="utf-8")).items()
    }
