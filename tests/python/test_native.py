import ctypes
import subprocess

import pytest
from conftest import BUILD

from flashgen import Error, _native, _tuning


@pytest.mark.parametrize(
    ("mirror", "name"),
    [
        (_native.Problem, "fg_problem"),
        (_native.Args, "fg_args"),
        (_native.Tensor, "fg_tensor"),
        (_native.Binding, "fg_binding"),
        (_native.InputReport, "fg_input_report"),
        (_tuning.Event, "fg_tune_event"),
        (_tuning.Options, "fg_tune_options"),
    ],
)
def test_structs_mirror_the_header(mirror, name):
    checks = [f"sizeof({name}) == {ctypes.sizeof(mirror)}"]
    for field, _ in mirror._fields_:
        checks.append(f"offsetof({name}, {field.rstrip('_')}) == {getattr(mirror, field).offset}")
    source = "#include <stddef.h>\n#include <flashgen/tools.h>\n"
    source += "".join(f'_Static_assert({check}, "{check}");\n' for check in checks)
    command = ["cc", "-fsyntax-only", f"-I{BUILD.parent}/runtime/include", "-xc", "-"]
    assert subprocess.run(command, input=source, text=True, check=False).returncode == 0


def test_refusals_become_value_errors():
    with pytest.raises(ValueError, match="head_dim is 100") as caught:
        _native.Plan(_native.Problem(dtype=_native.BF16, head_dim=100), 0)
    assert isinstance(caught.value, Error)
    assert caught.value.status == 2
