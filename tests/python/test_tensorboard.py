"""TensorBoard's event files, read back against metrics.jsonl."""

import struct

from program import TINY

STEP, FILE_VERSION, SUMMARY, SESSION_LOG = 2, 3, 5, 7


def checksum(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def fields(message):
    """A protobuf message's fields, as (number, value)."""
    rest = iter(message)

    def varint(byte):
        return byte if byte < 128 else byte - 128 + (varint(next(rest)) << 7)

    for key in rest:
        size = {1: 8, 5: 4}.get(key & 7) or varint(next(rest))
        yield key >> 3, size if key & 7 == 0 else bytes(next(rest) for _ in range(size))


def events(file):
    data = file.read_bytes()
    while data:
        (size,) = struct.unpack("<Q", data[:8])
        event = data[12 : 12 + size]
        assert (data[8:12], data[12 + size : 16 + size]) == (checksum(data[:8]), checksum(event))
        yield dict(fields(event))
        data = data[16 + size :]


def test_a_resumed_run_continues_its_scalars(workspace):
    workspace.write_jsonl("eval.jsonl", [{"input_ids": [1, 2, 3, 4]}])
    settings = TINY | {"output.tensorboard": True, "data.eval": "eval.jsonl"}
    workspace.train(settings)
    run = workspace.train(settings | {"train.steps": 5})

    scalars, starts = {}, []
    for file in sorted((run.dir / "tensorboard").glob("events.out.tfevents.*")):
        first, *later = events(file)
        assert first[FILE_VERSION] == b"brain.Event:2"
        starts += [event[STEP] for event in later if event.get(SESSION_LOG) == b"\x08\x01"]
        for event in later:
            for _, value in fields(event.get(SUMMARY, b"")):
                tag, number = dict(fields(value)).values()
                scalars.setdefault(tag.decode(), []).append((event[STEP], number))

    assert starts == [1, 4]
    for group, kind, names in [
        ("train", "step", ["loss", "grad_norm", "lr"]),
        ("eval", "eval", ["loss", "perplexity", "accuracy"]),
    ]:
        for name in names:
            logged = [(event["step"], struct.pack("<f", event[name])) for event in run.events(kind)]
            assert scalars[f"{group}/{name}"] == logged


def test_off_unless_asked_for(workspace):
    assert not (workspace.train(TINY).dir / "tensorboard").exists()
