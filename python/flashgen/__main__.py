"""The flashgen command: runs the C program, with the NVRTC that pip has installed in reach."""

import os
import signal
import sys

from flashgen import _locations


def main() -> None:
    program = _locations.program()
    folders = [str(path.parent) for path in _locations.nvrtc_libraries()]
    environment = dict(os.environ)
    if folders:
        given = environment.get("LD_LIBRARY_PATH")
        environment["LD_LIBRARY_PATH"] = ":".join([given, *folders] if given else folders)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execve(program, ["flashgen", *sys.argv[1:]], environment)
    except OSError as error:
        sys.exit(f"flashgen: cannot run {program}: {error.strerror}")


if __name__ == "__main__":
    main()
