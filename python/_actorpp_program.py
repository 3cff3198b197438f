"""The command `actorpp` of a wheel. It is outside the package, so that it need not import torch."""

import importlib.util
import os
import runpy
import signal
import sys
import sysconfig
from pathlib import Path

PACKAGE = Path(__file__).parent / "actorpp"


def require_torch() -> Path:
    """torch's folder. Raises ImportError unless it is the release that actorpp was built for."""
    wanted = (PACKAGE / "built_for").read_text().strip()
    cure = f"Run `{sys.executable} -m pip install torch=={wanted}`"
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise ImportError(f"actorpp needs torch {wanted}, and this Python has none. {cure}")
    folder = Path(spec.origin).parent
    found = runpy.run_path(str(folder / "version.py"))["__version__"]
    if found.partition("+")[0] != wanted:
        raise ImportError(
            f"this actorpp was built for torch {wanted}, and {folder} is torch {found}, whose "
            f"C++ interface differs. {cure}, or build actorpp for that torch, as docs/install.md "
            "describes"
        )
    return folder


def use_this_environment() -> None:
    """For tokenizers and for `launch`, whether or not the environment is active."""
    os.environ["ACTORPP_PYTHON"] = os.environ.get("ACTORPP_PYTHON") or sys.executable
    if (scripts := sysconfig.get_path("scripts")) not in os.get_exec_path():
        append_folder("PATH", scripts)


def append_folder(variable: str, folder: Path | str) -> None:
    """Last, so that a cluster's own MPI comes first."""
    os.environ[variable] = os.pathsep.join(filter(None, [os.environ.get(variable), str(folder)]))


def main() -> None:
    try:
        torch = require_torch()
    except ImportError as error:
        if os.environ.get("PMI_RANK", "0") == "0":  # once under mpirun
            sys.stderr.write(f"actorpp: error: {error}\n")
        sys.exit(2)
    use_this_environment()
    if torch.parent != PACKAGE.parent:
        append_folder("LD_LIBRARY_PATH", torch / "lib")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that
    program = str(PACKAGE / "bin/actorpp")
    os.execv(program, [program, *sys.argv[1:]])
