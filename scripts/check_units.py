"""Checks that the files of a unit share no file-local function's name.

The compiler refuses most names that are defined twice. Functions it takes for overloads, so that a
call might silently go to another file's.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from units import Unit, read_units

# clang-format leaves a namespace's declarations unindented, and comments its closing brace.
UNNAMED_NAMESPACE = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.MULTILINE | re.DOTALL)
RAW_STRING = re.compile(r'R"(\w*)\(.*?\)\1"', re.DOTALL)
FUNCTION = re.compile(r"^(?!using |template )[\w\[][^=\n]*?[ *&]([a-z]\w*)\(", re.MULTILINE)


def local_functions(source: Path) -> set[str]:
    text = RAW_STRING.sub("", source.read_text())
    names = {name for part in UNNAMED_NAMESPACE.findall(text) for name in FUNCTION.findall(part)}
    return names - {"operator", "fields"}  # overloads, each for one type


def faults(unit: Unit) -> Iterator[str]:
    owners: dict[str, Path] = {}
    for source in unit.sources:
        file = source.relative_to(unit.root)
        for name in sorted(local_functions(source)):
            if (owner := owners.setdefault(name, file)) != file:
                yield f"{file}: {owner} is in the same unit and has a `{name}` too. Rename one."


if __name__ == "__main__":
    found = [fault for unit in read_units(Path.cwd().resolve()) for fault in faults(unit)]
    print("\n".join(found) or "No unit has two file-local functions of one name")
    sys.exit(bool(found))
