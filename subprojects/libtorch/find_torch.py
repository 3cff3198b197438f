"""Prints the torch wheel's folder, without the seconds that importing it takes."""

import importlib.util
from pathlib import Path

if (spec := importlib.util.find_spec("torch")) and spec.origin:
    print(Path(spec.origin).resolve().parent)
