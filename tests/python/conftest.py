import os
import shlex
import subprocess
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("FLASHGEN_BUILD", Path(__file__).parents[2] / "build"))
TWIN = str(BUILD / "tests/twin/libtwin.so")


@pytest.fixture
def cli(tmp_path):
    """Runs a program with a cache of its own, on the twins if asked, and checks its status."""

    def run(line, status=0, twins=False, program=BUILD / "flashgen", **settings):
        env = {**os.environ, "FLASHGEN_CACHE_DIR": str(tmp_path / "cache")}
        if twins:
            env |= {"FLASHGEN_DRIVER": TWIN, "FLASHGEN_NVRTC": TWIN}
        command = [program, *shlex.split(line)]
        done = subprocess.run(
            command, env=env | settings, cwd=tmp_path, capture_output=True, text=True, check=False
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run
