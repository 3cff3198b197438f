"""Checks that dependencies point one way, as the table of folders in docs/architecture.md says."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]')
TABLE_ROW = re.compile(r"^\| `([\w/]+/)` \|", re.MULTILINE)
SOURCE_FOLDERS = ["include", "dsl", "src", "actors"]
PUBLIC = "include/actorpp/"
CLIENTS = ("src/cli/", "src/python/")
LAST_OF_SIMULATOR = "src/plan/"
UNLAYERED = "src/pch/"

# How each library's headers begin.
LIBRARIES = {
    "CAF": ("caf/",),
    "CLI11": ("CLI/",),
    "CUDA": ("cuda", "c10/cuda/", "ATen/cuda/"),
    "LibTorch": ("ATen/", "c10/", "torch/"),
    "MPI": ("mpi.h",),
    "NCCL": ("nccl.h",),
    "fmt": ("fmt/",),
    "pybind11": ("pybind11/",),
    "nlohmann_json": ("nlohmann/",),
    "toml++": ("toml++/",),
    "xxHash": ("xxhash.h",),
}
HOMES = {
    "CAF": "actors/",
    "CLI11": "src/cli/",
    "CUDA": "src/device/cuda/",
    "NCCL": "src/device/cuda/",
    "pybind11": "src/python/",
    "toml++": "dsl/",
}


class Tree:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.folders: list[str] = TABLE_ROW.findall((root / "docs/architecture.md").read_text())
        paths = [path for top in SOURCE_FOLDERS for path in (self.root / top).rglob("*.[ch]pp")]
        self.includes = {self.name(path): list(self.read(path)) for path in sorted(paths)}

    def name(self, path: Path) -> str:
        return str(path.resolve().relative_to(self.root))

    def read(self, path: Path) -> Iterator[tuple[int, str]]:
        """Each include's line, and its path from the root if it is ours."""
        folders = [path.parent, self.root / "include", self.root / "src", self.root]
        for line, text in enumerate(path.read_text().splitlines(), 1):
            if match := INCLUDE.match(text):
                ours = [folder / match[1] for folder in folders if (folder / match[1]).is_file()]
                yield line, self.name(ours[0]) if ours else match[1]

    def place(self, file: str) -> int | None:
        return next((at for at, name in enumerate(self.folders) if file.startswith(name)), None)

    def libraries_behind(self, header: str) -> set[str]:
        reached, pending = {header}, [header]
        while pending:
            new = {name for _, name in self.includes.get(pending.pop(), [])} - reached
            reached |= new
            pending += new
        return {
            library
            for library, beginnings in LIBRARIES.items()
            if any(name.startswith(beginnings) for name in reached)
        }

    def rule_against(self, file: str, place: int, library: str) -> str | None:
        if not file.startswith(HOMES.get(library, "")):
            return f"{library} stays in {HOMES[library]}"
        if file.startswith(PUBLIC):
            if library == "MPI" and file != PUBLIC + "mpi.hpp":
                return "of the public headers only mpi.hpp shows MPI"
            if library not in ("LibTorch", "MPI"):
                return f"public headers do not show {library}"
        elif place <= self.folders.index(LAST_OF_SIMULATOR) and library in ("LibTorch", "MPI"):
            return f"actorpp-sim builds without {library}"
        return None

    def faults(self) -> Iterator[str]:
        for file, includes in self.includes.items():
            place = self.place(file)
            if place is None:
                if not file.startswith(UNLAYERED):
                    yield f"{file}: its folder is not in the table of docs/architecture.md"
                continue
            for line, header in includes:
                rules = [
                    self.rule_against(file, place, library)
                    for library in sorted(self.libraries_behind(header))
                ]
                theirs = self.place(header)
                is_internal = theirs is not None and not header.startswith((PUBLIC, *CLIENTS))
                if (self.root / header).is_file() and (theirs is None or theirs > place):
                    rules.append(f"{self.folders[place]} uses only the folders above it")
                elif file.startswith(CLIENTS) and is_internal:
                    rules.append(f"{self.folders[place]} uses only the public headers")
                for rule in filter(None, rules):
                    yield f"{file}:{line}: includes {header}, but {rule}"


if __name__ == "__main__":
    faults = list(Tree(Path(sys.argv[1] if len(sys.argv) > 1 else ".")).faults())
    print("\n".join(faults) or "Dependencies point one way")
    sys.exit(bool(faults))
