"""What the public headers promise programs, and kernel_params.h promises packs, a fact a line.

Run it to print the baseline. Growth only adds lines, so a version is compatible with a baseline
whose lines it all has. The order and the types of a struct's fields fix their offsets.
"""

import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

HEADERS = Path(__file__).parents[2] / "runtime/include"
BASELINE = Path(__file__).parents[1] / "fixtures/abi.txt"

Node = dict[str, Any]


def _clang(headers: Path, *flags: str) -> str:
    paths = [*sorted(headers.glob("flashgen/*.h")), *headers.parent.glob("kernel_params.h")]
    source = "".join(f'#include "{path}"\n' for path in paths)
    command = ["clang", f"-I{headers}", *flags, "-xc", "-"]
    return subprocess.run(command, input=source, text=True, capture_output=True, check=True).stdout


def _value(node: Node) -> str:
    return str(node["value"]) if "value" in node else _value(node["inner"][0])


def _facts_of(node: Node) -> Iterator[str]:
    kind, name, inner = node["kind"], node.get("name", ""), node.get("inner", [])
    if kind == "EnumDecl":
        for constant in inner:
            if constant.get("name", "").startswith("FG_"):
                yield f"constant {constant['name']}: {_value(constant)}"
    elif name.startswith("fg_") and kind == "RecordDecl":
        fields = [field for field in inner if field["kind"] == "FieldDecl"]
        for place, field in enumerate(fields):
            bits = ", a bit-field" if field.get("isBitfield") else ""
            yield f"field {name}[{place}] {field['name']}: {field['type']['qualType']}{bits}"
        if fields and fields[0]["name"] != "size":
            yield f"fields of {name}, which other structs hold by value: {len(fields)}"
    elif name.startswith("fg_"):
        yield f"{kind.removesuffix('Decl').lower()} {name}: {node['type']['qualType']}"


def facts(headers: Path = HEADERS) -> list[str]:
    tree = json.loads(_clang(headers, "-fsyntax-only", "-Xclang", "-ast-dump=json"))
    macros = re.findall(r"^#define (FG_\w+) (.+)$", _clang(headers, "-E", "-dM"), re.MULTILINE)
    found = [fact for node in tree["inner"] for fact in _facts_of(node)]
    return [*dict.fromkeys(found), *(f"macro {name}: {text}" for name, text in sorted(macros))]


def broken(baseline: list[str], current: list[str]) -> list[str]:
    """The baseline's facts that no longer hold. A reserved field may get a name."""
    renamed = (re.sub(r"^(field \S+) \w+:", r"\1 reserved:", fact) for fact in current)
    return sorted(set(baseline) - set(current) - set(renamed))


if __name__ == "__main__":
    print(*facts(), sep="\n")
