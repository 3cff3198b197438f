"""C++ and Python programs in the docs are quoted from code that tests run, so they stay true."""

import re

import pytest

from program import ROOT

OMISSION = re.compile(r"(?://|#) \.\.\.")


def squeezed(code):
    return "".join(code.split())


def is_quoted_from(block, source):
    position = 0
    for part in OMISSION.split(block):
        position = source.find(squeezed(part), position)
        if position < 0:
            return False
    return True


@pytest.mark.parametrize(("language", "pattern"), [("cpp", "*.[ch]pp"), ("python", "*.py")])
def test_every_block_is_in_an_example_or_a_test(language, pattern):
    folders = ("examples", "tests", "src/spec/families")
    files = [file for folder in folders for file in (ROOT / folder).rglob(pattern)]
    sources = [squeezed(file.read_text()) for file in files]
    blocks = [
        (page.name, block)
        for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
        for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)
    ]
    assert blocks
    strays = [
        f"{page}:\n{block}"
        for page, block in blocks
        if not any(is_quoted_from(block, source) for source in sources)
    ]
    assert not strays, "\n".join(strays)
