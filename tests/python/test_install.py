"""The existing build, installed elsewhere. scripts/test-install starts from the source instead."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from program import MPIRUN, ROOT

TOOLS = str(ROOT / ".venv/bin")
CONSUMER = ROOT / "tests/install"
JOB = CONSUMER / "job/train.toml"


def run(*command, status=0, cwd=None, **variables):
    env = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def tool(*command, **options):
    return run(*command, PATH=f"{TOOLS}:{os.environ['PATH']}", **options)


@pytest.fixture(scope="module")
def prefix():
    with tempfile.TemporaryDirectory() as folder:
        tool("meson", "install", "-C", ROOT / "build", "--no-rebuild", "--destdir", folder)
        yield next(Path(folder).rglob("bin/actorpp")).parents[1]


def in_libdir(prefix, name):
    return [*prefix.glob(f"lib*/{name}"), *prefix.glob(f"lib/*/{name}")]


def test_the_program_uses_its_own_files(prefix, tmp_path):
    program = prefix / "bin/actorpp"
    out = run(MPIRUN, "-n", "2", program, "run", JOB, cwd=tmp_path, ACTORPP_CACHE=tmp_path)
    assert "Report:" in out
    for binary in [program, *in_libdir(prefix, "actorpp/libactorpp-cuda.so")]:
        libraries = run("ldd", binary)
        assert "not found" not in libraries
        assert f"{ROOT}/build" not in libraries

    script = prefix / "share/actorpp/actorpp_data.py"
    content = script.read_bytes()
    script.write_text("raise SystemExit('the installed script')")
    out = run(program, "generate", JOB, "--prompt", "one", cwd=tmp_path, status=2)
    script.write_bytes(content)
    assert "ended early (the installed script)" in out
    assert f"{ROOT}/.venv/bin/python" in out


def test_a_python_without_the_libraries_is_told_what_to_install(prefix, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare")
    python = tmp_path / "bare/bin/python"
    variables = {"ACTORPP_PYTHON": python, "ACTORPP_CACHE": tmp_path}
    out = run(prefix / "bin/actorpp", "run", JOB, cwd=tmp_path, status=2, **variables)
    assert f"`{python} -m pip install transformers jinja2`" in out


def test_files_for_shells_and_editors(prefix):
    for file, command in {
        "actorpp/topology.schema.json": ["schema"],
        "bash-completion/completions/actorpp": ["completion", "bash"],
        "zsh/site-functions/_actorpp": ["completion", "zsh"],
        "fish/vendor_completions.d/actorpp.fish": ["completion", "fish"],
    }.items():
        assert (prefix / "share" / file).read_text() == run(prefix / "bin/actorpp", *command)


@pytest.mark.parametrize("system", ["meson", "cmake"])
def test_another_project_links_both_libraries(prefix, tmp_path, system):
    if system == "meson":
        (found_in,) = in_libdir(prefix, "pkgconfig")
        tool("meson", "setup", tmp_path, CONSUMER, PKG_CONFIG_PATH=found_in)
    else:
        tool("cmake", "-GNinja", "-S", CONSUMER, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    tool("ninja", "-C", tmp_path)
    assert run(tmp_path / "simulator") == "makespan 33\n"
    assert "torch" not in run("ldd", tmp_path / "simulator")
    # Beside the program, since this installation is not at the prefix that it was built for.
    trainer = shutil.copy(tmp_path / "trainer", prefix / "bin")
    assert run(MPIRUN, "-n", "2", trainer, JOB).startswith("12 tokens, loss ")
