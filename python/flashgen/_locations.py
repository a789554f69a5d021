"""Where the native files are."""

from __future__ import annotations

import os
import sys
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_SONAME = "libflashgen.so.0"


def library() -> str:
    """$FLASHGEN_LIBRARY; else the wheel's, or that of this source tree; else the system's."""
    if chosen := os.environ.get("FLASHGEN_LIBRARY"):
        return chosen
    for folder in (_PACKAGE / "native", _PACKAGE.parent.parent / "build"):
        if (folder / _SONAME).exists():
            return str(folder / _SONAME)
    return _SONAME


def program() -> Path:
    """The flashgen command, which is beside the library."""
    return (Path(library()) if "/" in library() else _PACKAGE / "native" / _SONAME).with_name(
        "flashgen"
    )


def nvrtc_libraries() -> list[Path]:
    """Those of NVIDIA's wheels, which PyTorch's own bring along."""
    pattern = "nvidia/*/lib/libnvrtc.so.1[23]"
    return [path for folder in sys.path if folder for path in sorted(Path(folder).glob(pattern))]
