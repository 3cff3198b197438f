"""Unpacks compressed files, and writes tables and datasets as JSONL with a line for each row."""

import csv
import io
import json
import math
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replies import InputError, TransientError, send, summary

BLOCK_BYTES = 1 << 20
CSV_ROW_BYTES = 1 << 23  # a row must fit in a block
BATCH_ROWS = 256
SEPARATORS = {"csv": ",", "tsv": "\t"}

# Some rows or bytes, and the share of the source that has been read.
Pieces = Iterator[tuple[list[dict[str, Any]] | bytes, float]]


@dataclass
class Source:
    path: str
    kind: str
    compression: str
    split: str
    name: str
    revision: str

    def open(self) -> tuple[Any, Any]:
        """Its bytes, and a function that gives the share of the file that has been read."""
        import pyarrow

        file = pyarrow.OSFile(self.path)
        size = max(1, file.size())
        stream = pyarrow.input_stream(file, compression=self.compression or None)
        return stream, lambda: file.tell() / size


def read_bytes(source: Source) -> Pieces:
    stream, done = source.open()
    while block := stream.read(BLOCK_BYTES):
        yield block, done()


def read_cells(source: Source, strict: bool) -> Iterator[list[str]]:
    text = io.TextIOWrapper(source.open()[0], "utf-8-sig", errors="surrogateescape", newline="")
    csv.field_size_limit(CSV_ROW_BYTES)
    return filter(None, csv.reader(text, delimiter=SEPARATORS[source.kind], strict=strict))


def check_quotes(source: Source) -> None:
    """pyarrow would take the rows after a stray quote for one cell."""
    rows = 0
    try:
        for _ in read_cells(source, strict=True):
            rows += 1
    except csv.Error as error:
        raise InputError(
            "a cell starts with a double quote and does not end with one, or is over 8 MB "
            f"({error}); put the whole cell in double quotes, and double those within it",
            rows,
        ) from None


def read_header(source: Source) -> list[str]:
    names = next(read_cells(source, strict=False), [])
    if re.search("[\0\udc80-\udcff]", "".join(names)):
        raise InputError("is not UTF-8; save it as UTF-8")
    if len(names) == 1 and (other := re.search("[,;\t|]", names[0])):
        raise InputError(
            f"its columns are separated by {other[0]!r}; save it with commas as .csv, or with "
            "tabs as .tsv"
        )
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"two columns are named {json.dumps(twice[0])}; rename one")
    return names


def read_csv(source: Source) -> Pieces:
    import pyarrow.csv

    names = read_header(source)
    if not names:
        return
    check_quotes(source)
    stream, done = source.open()
    try:
        for batch in pyarrow.csv.open_csv(
            stream,
            pyarrow.csv.ReadOptions(use_threads=False, block_size=CSV_ROW_BYTES),
            pyarrow.csv.ParseOptions(delimiter=SEPARATORS[source.kind], newlines_in_values=True),
            # An answer of 007 is text too.
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.string())),
        ):
            rows = batch.to_pylist()
            yield [{k: v.replace("\r\n", "\n") for k, v in row.items()} for row in rows], done()
    except pyarrow.ArrowInvalid as error:
        if not (found := re.search(r"Row #(\d+): (.*)", str(error))):
            raise
        row = int(found[1]) - 1  # pyarrow counts the header
        if "UTF8" in found[2]:
            raise InputError("is not UTF-8; save it as UTF-8", row) from None
        raise InputError(
            f"{found[2][:120]}; put a cell that has the separator in double quotes", row
        ) from None


def read_parquet(source: Source) -> Pieces:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(source.path, buffer_size=BLOCK_BYTES, pre_buffer=False)
    for number, batch in enumerate(file.iter_batches(BATCH_ROWS)):
        yield batch.to_pylist(), number * BATCH_ROWS / file.metadata.num_rows


def open_dataset(source: Source) -> Any:
    # datasets imports a torch that sys.modules names, even as None.
    sys.modules.pop("torch", None)
    import datasets

    datasets.disable_progress_bars()
    folder = Path(source.path)
    if source.kind == "arrow":
        return datasets.Dataset.from_file(source.path)
    saved = folder.is_absolute() and any(
        (folder / name).exists() for name in ("dataset_dict.json", "state.json")
    )
    if not saved:
        send({"note": f"Loading {source.path}"})
        return datasets.load_dataset(
            source.path, source.name or None, split=source.split, revision=source.revision or None
        )
    dataset = datasets.load_from_disk(source.path)
    if not isinstance(dataset, dict):
        return dataset
    if source.split in dataset or (len(dataset) == 1 and not source.split):
        return dataset[source.split or next(iter(dataset))]
    raise InputError(
        f"has the splits {', '.join(dataset)}; name one, as in "
        f'{{ path = "{folder.name}", split = "{next(iter(dataset))}" }}'
    )


def read_dataset(source: Source) -> Pieces:
    dataset = open_dataset(source).with_format(None)
    for first in range(0, len(dataset), BATCH_ROWS):
        columns = dataset[first : first + BATCH_ROWS]
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        yield rows, first / len(dataset)


def without_nan(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_nan(each) for key, each in value.items()}
    if isinstance(value, list):
        return [without_nan(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def json_line(row: dict[str, Any]) -> bytes:
    """What JSON lacks, such as bytes or a date, becomes an object that no field of ours takes."""

    def foreign(value: object) -> dict[str, str]:
        return {"type": type(value).__name__}

    try:
        text = json.dumps(row, ensure_ascii=False, allow_nan=False, default=foreign)
    except ValueError:
        text = json.dumps(without_nan(row), ensure_ascii=False, default=foreign)
    return text.encode() + b"\n"


READERS = {"bytes": read_bytes, "csv": read_csv, "tsv": read_csv, "parquet": read_parquet}


def read(source: Source) -> Pieces:
    try:
        yield from READERS.get(source.kind, read_dataset)(source)
    except InputError:
        raise
    except ModuleNotFoundError as error:
        raise InputError(
            f"reading it needs {error.name}; run `{sys.executable} -m pip install datasets`"
        ) from None
    except ConnectionError as error:
        raise TransientError(
            f"{source.path} is not a folder, nor in the cache, and the hub cannot be reached "
            f"({summary(error)}); connect to the network, or name a downloaded folder"
        ) from None
    except Exception as error:
        if source.kind == "dataset":
            raise InputError(
                f"cannot load it: {' '.join(str(error).split())[:400]}; check its path, name and "
                "split, and for a private or gated dataset log in with `hf auth login`"
            ) from None
        raise InputError(
            f"cannot read it as {source.compression or source.kind}: {summary(error)}; check its "
            "extension, or copy it again"
        ) from None


def unpack(source: Source, to: Path) -> None:
    try:
        with to.open("wb") as file:
            for piece, done in read(source):
                file.write(piece if isinstance(piece, bytes) else b"".join(map(json_line, piece)))
                send({"piece": [], "done": done})
    except OSError as error:
        raise InputError(
            f"cannot unpack it to {to.parent}: {summary(error)}; make room there, or set "
            "ACTORPP_CACHE to another folder"
        ) from None
