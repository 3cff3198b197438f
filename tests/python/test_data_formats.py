"""Data as people keep it gives the samples of the same records in JSONL."""

import csv
import gzip
import io
import json
import os
import struct

import pyarrow
import pyarrow.parquet
import pytest

from program import TINY
from tiny_tokenizers import TEMPLATES, save_tokenizer, tagged, untagged, words

SETTINGS = TINY | {"data.seq_len": 200, "data.shuffle": False}
PAIRS = [
    {"prompt": 'a, "b"\tc', "completion": "007"},
    {"prompt": "two\nlines", "completion": "1.50"},
    {"prompt": "naïve 語", "completion": "NA"},
    {"prompt": "d", "completion": "true"},
]
EXPECTED = [f"{pair['prompt']}[{pair['completion']}]" for pair in PAIRS]
JSONL = "".join(json.dumps(pair) + "\n" for pair in PAIRS).encode()


def table_text(delimiter=",", line_end="\n"):
    text = io.StringIO()
    writer = csv.DictWriter(text, PAIRS[0], delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(PAIRS)
    return text.getvalue().replace("\n", line_end)


def parquet(records):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), sink, row_group_size=3)
    return sink.getvalue().to_pybytes()


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


def show(workspace, train, settings=None, status=0, env=None):
    topology = workspace.prepare(SETTINGS | {"data.train": train} | (settings or {})).topology
    return workspace.actorpp("data", topology, "--json", "--samples", 9999, status=status, env=env)


def marked(workspace, train, settings=None, env=None):
    return [
        "".join(f"[{run['text']}]" if run["scored"] else run["text"] for run in sequence)
        for sample in show(workspace, train, settings, env=env).json()["first_samples"]
        for sequence in sample
    ]


def write(workspace, name, content):
    path = workspace.folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return name


FILES = {
    "a.parquet": parquet([pair | {"score": float("nan"), "id": b"\xff"} for pair in PAIRS]),
    "a.csv": table_text().encode(),
    "WINDOWS.CSV": ("\ufeff" + table_text(line_end="\r\n") + "\r\n\r\n").encode(),
    "a.tsv": table_text("\t").encode(),
    "a.tsv.zst": zstd(table_text("\t").encode()),
    "a.json.gz": gzip.compress(json.dumps(PAIRS, indent=1).encode()),
    "joined.JSONL.GZ": gzip.compress(JSONL[:50]) + gzip.compress(JSONL[50:]),
    "a.jsonl.zst": zstd(JSONL),
}


def test_every_format(workspace):
    names = [write(workspace, name, content) for name, content in FILES.items()]
    cache = workspace.folder / "cache"
    assert marked(workspace, names, env={"ACTORPP_CACHE": str(cache)}) == EXPECTED * len(FILES)
    assert {file.suffix for file in cache.iterdir()} == {".tokens"}


def test_compressed_text(workspace):
    text = words(500).encode()
    packed, plain = (
        write(workspace, "a.txt.gz", gzip.compress(text)),
        write(workspace, "a.txt", text),
    )
    save_tokenizer(workspace.folder / "tokenizer")
    for settings in {}, {"data.tokenizer": "tokenizer", "model.config.vocab_size": 400}:
        assert marked(workspace, packed, settings) == marked(workspace, plain, settings)


def test_folders_and_globs(workspace):
    lines = JSONL.splitlines(keepends=True)
    for name, content in [
        ("set [1]/b/2.jsonl.gz", gzip.compress(lines[2])),
        ("set [1]/a.jsonl", lines[0]),
        ("set [1]/b/1.jsonl", lines[1]),
        ("set [1]/c.parquet", parquet(PAIRS[3:])),
        ("set [1]/README.md", b"no data"),
        ("set [1]/.cache/x.jsonl", b"no data"),
    ]:
        write(workspace, name, content)
    assert marked(workspace, "set [1]") == EXPECTED
    assert "README.md" in show(workspace, "set [1]").stderr
    assert marked(workspace, "set [1]/b/*.jsonl*") == EXPECTED[1:3]
    assert marked(workspace, "set [1]/**/*.jsonl") == EXPECTED[:2]
    write(workspace, "nested/a/b.jsonl", JSONL)
    write(workspace, "nested/a/c.jsonl", b"")
    assert marked(workspace, "nested/**/*") == EXPECTED
    assert "1 empty file left out" in show(workspace, "nested").stderr
    assert "matches no file" in show(workspace, "set [1]/*.csv", status=2).stderr


def test_folders_of_datasets(workspace):
    import datasets

    train, test = datasets.Dataset.from_list(PAIRS[:3]), datasets.Dataset.from_list(PAIRS[3:])
    train.with_format("torch").save_to_disk(workspace.folder / "one/within", num_shards=2)
    datasets.DatasetDict(train=train, test=test).save_to_disk(workspace.folder / "both")
    write(workspace, "clone/data/train-0.parquet", parquet(PAIRS[:1]))
    write(workspace, "clone/data/test-0.parquet", parquet(PAIRS[1:]))
    entries = ["one", {"path": "both", "split": "test"}, {"path": "clone", "split": "test"}]
    env = {"HF_HOME": str(workspace.folder / "hf"), "HF_HUB_OFFLINE": "1"}
    assert marked(workspace, entries, env=env) == EXPECTED + EXPECTED[1:]
    assert "has the splits train, test" in show(workspace, "both", status=2).stderr


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.parquet", parquet([*PAIRS, {"prompt": "a"}]), 'a.parquet: row 5: "completion" is null'),
        ("a.parquet", parquet(PAIRS)[:-9], "a.parquet: cannot read it as parquet"),
        ("a.csv", (table_text() + "a,b,c\n").encode(), "a.csv: row 5: Expected 2 columns, got 3"),
        ("a.csv", table_text(";").encode(), "a.csv: its columns are separated by ';'"),
        ("a.csv", table_text().encode("utf-16"), "save it as UTF-8"),
        ("a.csv", b"prompt,completion\na,b\n\xe9,c\n", "a.csv: row 2: is not UTF-8"),
        ("a.csv", b"q,a\n1,2\n", "a.csv: row 1: the record has no"),
        ("a.jsonl.gz", gzip.compress(JSONL + b'{"text": 1}'), 'a.jsonl.gz:5: "text" must be'),
        ("a.jsonl.gz", gzip.compress(JSONL)[:-20], "a.jsonl.gz: cannot read it as gzip"),
        ("a.tsv", b'text\na\n"To be\nb\nc\n', "a.tsv: row 2: a cell starts with a double quote"),
        ("a.csv", b'text\n"Hi" he said\n', "a.csv: row 1: a cell starts with a double quote"),
        ("a.csv", b"prompt,completion,label,weight\na,b,1,1.0\nc,d,False,1\n", 'row 2: "label"'),
        ("a.tar.gz", b"a", ".tar.gz files are not read"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_record_is_named(workspace, name, content, said):
    assert said in show(workspace, write(workspace, name, content), status=2).stderr


def message(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize("mark", [tagged, untagged])
def test_forms_of_conversation(workspace, mark):
    save_tokenizer(workspace.folder / "tokenizer", template=mark(TEMPLATES["plain"]))
    settings = {"data.tokenizer": "tokenizer", "model.config.vocab_size": 400}
    turns = [
        ("system", "s"),
        ("user", "q"),
        ("assistant", "a"),
        ("user", "r\n\ni"),
        ("assistant", "b"),
    ]
    messages = [message(*turn) for turn in turns]
    senders = {"system": "system", "user": "Human", "assistant": "gpt"}
    shared = [{"from": senders[role], "value": text} for role, text in turns]
    parts = [
        message(role, [{"type": "text", "text": each} for each in text]) for role, text in turns
    ]
    every_turn = [
        {"messages": messages},
        {"conversations": shared, "id": 3},
        {"conversations": shared[1:], "system": "s"},
        {"messages": parts},
    ]
    last_turn = [
        {"prompt": messages[:4], "completion": messages[4:]},
        {"prompt": parts[:4], "completion": "b"},
        {"system": "s", "history": [["q", "a"]], "instruction": "r", "input": "i", "output": "b"},
    ]
    text = (
        "<s>system\ns<end><s>user\nq<end><s>assistant\n{}<s>user\nr\n\ni<end><s>assistant\n[b<end>]"
    )
    file = workspace.write_jsonl("a.jsonl", every_turn + last_turn)
    expected = [text.format("[a<end>]")] * 4 + [text.format("a<end>")] * 3
    assert marked(workspace, file, settings) == expected

    file = workspace.write_jsonl("b.jsonl", [{"q": "x", "a": "y"}])
    settings |= {"data.fields": {"prompt": "q", "completion": "a"}}
    assert marked(workspace, file, settings) == ["x[y</s>]"]
    templated = marked(workspace, file, settings | {"data.apply_chat_template": True})
    assert templated == ["<s>user\nx<end><s>assistant\n[y<end>]"]
    image = [message("user", [{"type": "image"}]), messages[2]]
    file = workspace.write_jsonl("c.jsonl", [{"messages": image}])
    assert "c.jsonl:1: message 1 has a part" in show(workspace, file, settings, status=2).stderr


def test_alpacas_other_columns(workspace):
    save_tokenizer(workspace.folder / "tokenizer", template=tagged(TEMPLATES["plain"]))
    settings = {"data.tokenizer": "tokenizer", "model.config.vocab_size": 400}
    record = {"instruction": "q", "context": "more", "output": "a", "text": "whole"}
    data = workspace.write_jsonl("a.jsonl", [record])
    assert marked(workspace, data, settings) == ["w[hole</s>]"]
    settings |= {"data.apply_chat_template": True}
    assert '"context" would be left out' in show(workspace, data, settings, status=2).stderr
    (text,) = marked(workspace, data, settings | {"data.fields": {"input": "context"}})
    assert "q\n\nmore" in text and "hole" not in text


def test_alpaca_without_a_template(workspace):
    records = [{"instruction": "i", "context": context, "response": "o"} for context in ("", "c")]
    settings = {"data.fields": {"input": "context", "output": "response"}}
    assert marked(workspace, workspace.write_jsonl("a.jsonl", records), settings) == [
        "### Instruction:\ni\n\n### Response:\n[o]",
        "### Instruction:\ni\n\n### Input:\nc\n\n### Response:\n[o]",
    ]


def test_what_is_cut_or_dropped_is_counted(workspace):
    records = [{"prompt": "\x1b" * n, "completion": "ab"} for n in (1, 2, 3, 4, 9)]
    settings = {"data.train": workspace.write_jsonl("a.jsonl", records), "data.seq_len": 4}
    run = workspace.train(SETTINGS | settings)
    assert "5 records, 3 cut at 4 tokens, 2 with nothing to score" in run.outcome.stdout
    text = workspace.actorpp("data", run.topology).stdout
    assert "\\x1b\\x1b\\x1b⟦a⟧" in text and "\x1b" not in text
    assert "min 3, median 4, 90% 4, 99% 4, max 4" in text
    data = show(workspace, "a.jsonl", settings | {"data.overlong": "drop"}).json()
    assert [data[key] for key in ("samples", "cut", "dropped", "unscored")] == [2, 0, 3, 0]


def test_many_records_go_to_every_core_and_keep_their_order(workspace):
    tokenizer = save_tokenizer(workspace.folder / "tokenizer")
    texts = [f"{number} the" for number in range(6000)]
    file = workspace.write_jsonl("a.jsonl", [{"text": text} for text in texts])
    settings = {"data.tokenizer": "tokenizer", "model.config.vocab_size": 400}
    samples = show(workspace, file, settings).json()["first_samples"]
    ours = [[id for run in sample[0] for id in run["token_ids"]] for sample in samples]
    assert ours == [tokenizer(text + "</s>").input_ids for text in texts]


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a.bin"])
def test_a_second_start_does_not_read_the_corpus(workspace, name):
    """The kernel counts what this process and its finished children have read."""

    def bytes_read_by(*arguments):
        def so_far():
            with open("/proc/self/io") as counts:
                return int(counts.readline().split()[1])

        before = so_far()
        workspace.actorpp(*arguments)
        return so_far() - before

    size = 1 << 24
    content = (json.dumps({"text": "a" * 4083}) + "\n").encode() * (size // 4096)
    write(workspace, name, content)
    write(workspace, "a.idx", b"MMIDIDX\0\0" + struct.pack("<QBQQiqq", 1, 1, 1, 1, size, 0, 0))
    topology = workspace.prepare(SETTINGS | {"data.train": name}).topology
    assert bytes_read_by("check", topology) > size
    assert bytes_read_by("check", topology) < size / 4
    # An edit is found although the size and the time of modification are the same.
    before = os.stat(workspace.folder / name)
    write(workspace, name, content.replace(b"aa", b"ab", 1))
    os.utime(workspace.folder / name, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert bytes_read_by("check", topology) > size
