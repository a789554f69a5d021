import re
import shutil
import subprocess

import abi
import pytest
from conftest import BUILD


def test_the_headers_keep_every_promise_of_the_baseline():
    assert abi.broken(abi.BASELINE.read_text().splitlines(), abi.facts()) == []


def test_structs_have_no_padding_in_which_a_new_field_could_hide():
    structs = set(re.findall(r"^field (\w+)\[0\] size:", "\n".join(abi.facts()), re.MULTILINE))
    source = "".join(f'#include "{path}"\n' for path in abi.HEADERS.glob("flashgen/*.h"))
    source += "".join(f"{name} an_{name} = {{.size = sizeof({name})}};\n" for name in structs)
    command = ["cc", "-fsyntax-only", "-Wpadded", "-Werror", f"-I{abi.HEADERS}", "-xc", "-"]
    assert subprocess.run(command, input=source, text=True, check=False).returncode == 0


@pytest.mark.parametrize("library", ["libflashgen.so", "libflashgen-rt.so"])
def test_a_library_exports_the_declared_functions_and_nothing_else(library):
    table = subprocess.check_output(["nm", "-D", "--defined-only", BUILD / library], text=True)
    declared = re.findall(r"^function (\w+)", "\n".join(abi.facts()), re.MULTILINE)
    assert sorted(line.split()[-1] for line in table.splitlines()) == sorted(declared)


@pytest.mark.parametrize(
    ("before", "after", "breach"),
    [
        ("} fg_engine_options;", "int64_t later; } fg_engine_options;", None),
        ("int32_t reserved;", "int32_t named_now;", None),
        ("FG_OK = 0,", "FG_OK = 0, FG_NEW = 99,", None),
        ("FG_API const char *fg_version", "int fg_new(void); FG_API const char *fg_version", None),
        ("int32_t packs_only;", "int64_t early; int32_t packs_only;", "packs_only"),
        ("int32_t packs_only;", "int64_t packs_only;", "packs_only"),
        ("int32_t packs_only;", "int32_t only_packs;", "packs_only"),
        ("FG_ERROR_IO = 8", "FG_ERROR_IO = 18", "FG_ERROR_IO"),
        ("uint64_t size);", "uint32_t size);", "fg_engine_add_pack"),
        ("fg_version(void)", "fg_release(void)", "fg_version"),
        ("(void *user, int32_t level", "(int32_t level", "fg_logger"),
        ("typedef int32_t fg_status", "typedef int64_t fg_status", "fg_status"),
        ("    int pairs;", "int before; int pairs;", "fg_rotary"),
        ("} fg_view;", "int later; } fg_view;", "fg_view"),
    ],
)
def test_growth_is_allowed_and_other_changes_are_caught(tmp_path, before, after, breach):
    runtime = shutil.copytree(abi.HEADERS.parent, tmp_path / "runtime")
    headers = [runtime / "include/flashgen/engine.h", runtime / "kernel_params.h"]
    header = next(path for path in headers if before in path.read_text())
    header.write_text(header.read_text().replace(before, after))
    breaches = "\n".join(abi.broken(abi.facts(), abi.facts(runtime / "include")))
    assert breach in breaches if breach else not breaches
