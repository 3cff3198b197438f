"""Tokenizes a text file of any size."""

import itertools
import os
import re
import sys
from collections.abc import Iterator
from typing import Any

from replies import InputError
from tokenizer import added_around, encode_with_offsets

# Each slice is seen with some text on both sides, so that its tokens are those that the whole text
# would give.
SLICE_CHARACTERS = 1 << 16
CONTEXT_CHARACTERS = 1 << 11
SLICES_PER_BATCH = max(8, len(os.sched_getaffinity(0)))  # the tokenizer has a thread a core


def read_slices(file: str, name: str) -> Iterator[tuple[str, str, str]]:
    """Each slice of the text, between what comes just before it and just after."""
    try:
        with open(file, encoding="utf-8-sig") as text:
            before, current = "", text.read(SLICE_CHARACTERS)
            while current:
                following = text.read(SLICE_CHARACTERS)
                yield before[-CONTEXT_CHARACTERS:], current, following[:CONTEXT_CHARACTERS]
                before, current = current, following
    except UnicodeDecodeError:
        with open(file, encoding="utf-8", errors="surrogateescape") as text:
            lines = enumerate(text, 1)
            line = next(number for number, line in lines if re.search("[\udc80-\udcff]", line))
        raise InputError(f"{name}:{line}: is not UTF-8; save it as UTF-8") from None


def encode_text_file(tokenizer: Any, file: str, name: str) -> Iterator[tuple[list[int], float]]:
    """Pieces of the tokens, each with the share of the file that is done."""
    leading, trailing = added_around(tokenizer)
    yield leading, 0
    slices = read_slices(file, name)
    done_bytes, total_bytes = 0, os.path.getsize(file)
    while batch := list(itertools.islice(slices, SLICES_PER_BATCH)):
        encoded = encode_with_offsets(tokenizer, ["".join(texts) for texts in batch])
        for (before, own, after), (ids, offsets) in zip(batch, encoded, strict=True):
            first = len(before)
            end = first + len(own) if after else sys.maxsize
            tokens = zip(ids, offsets, strict=True)
            yield (
                [token for token, (start, _) in tokens if first <= start < end],
                done_bytes / total_bytes,
            )
            done_bytes += len(own.encode())
    yield trailing, 1
