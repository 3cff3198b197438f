"""Runs clang-tidy with the flags of build/, and remembers which files passed.

A pass holds until the file, a project header that it reaches, its flags, the configuration or the
pinned tools change. Passes are kept outside the checkout, so a fresh clone has them too.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"
PASSES = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "actorpp-clang-tidy"
SETTINGS = [ROOT / ".clang-tidy", ROOT / "scripts/requirements.txt"]
INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def parsing_flags(command: str) -> list[str]:
    """Without g++'s warnings, outputs and precompiled header, which clang cannot read."""
    flags = []
    words = iter(shlex.split(command))
    for word in words:
        if word in ("-isystem", "-idirafter"):
            flags += [word, next(words)]
        elif word.startswith(("-I", "-isystem", "-D", "-U", "-std=", "-m", "-fopenmp", "-pthread")):
            flags.append(word)
    return flags


def project_files(source: Path, flags: list[str]) -> set[Path]:
    """The source, and every header of the project that it could include."""
    folders = [BUILD / flag[2:] for flag in flags if flag.startswith("-I")]
    found, pending = {source}, [source]
    while pending:
        file = pending.pop()
        for name in INCLUDE.findall(file.read_bytes()):
            for folder in [file.parent, *folders]:
                header = (folder / name.decode()).resolve()
                if header not in found and header.is_relative_to(ROOT) and header.is_file():
                    found.add(header)
                    pending.append(header)
    return found


def fingerprint(source: Path, flags: list[str]) -> str:
    digest = hashlib.sha256(repr([str(source), *flags]).replace(str(ROOT), "").encode())
    for file in [*SETTINGS, *sorted(project_files(source, flags))]:
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def check(source: Path, command: str | None) -> bool:
    name = source.relative_to(ROOT)
    if command is None:
        print(f"{name}: no meson.build lists this file", flush=True)
        return False
    flags = parsing_flags(command)
    record = PASSES / fingerprint(source, flags)
    if record.exists():
        return True
    tidy = ["clang-tidy", "--quiet", str(source), "--", *flags]
    result = subprocess.run(tidy, cwd=BUILD, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        print(f"{name}: failed\n{result.stdout}{result.stderr}", flush=True)
        return False
    record.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("sources", nargs="+", type=lambda name: Path(name).resolve())
    args = parser.parse_args()

    entries = json.loads((BUILD / "compile_commands.json").read_text())
    commands = {(BUILD / entry["file"]).resolve(): entry["command"] for entry in entries}
    PASSES.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(args.jobs) as pool:
        clean = list(pool.map(lambda source: check(source, commands.get(source)), args.sources))
    print(f"clang-tidy: {sum(clean)} of {len(clean)} files are clean")
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
