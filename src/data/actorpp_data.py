"""What actorpp asks of Hugging Face's libraries: downloads, tokenizers and chat templates.

Each line of standard input is a JSON request: "do" names a method of Session, and the other fields
are its arguments. Each line of standard output is a JSON reply. A request may give any number of
{"note": line for the user} and {"piece": tokens}, and ends with its result or {"error": cause}.
"""

import itertools
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Reply = dict[str, Any]
Message = dict[str, Any]
Span = tuple[int, int]
Sample = tuple[list[int], list[int]]

UNSCORED = -100
HUB_TIMEOUT_SECONDS = 15
PROGRESS_SECONDS = 5
# Long text is tokenized in slices. Each is seen with some text on both sides, so that its tokens
# are those that the whole text would give.
SLICE_CHARACTERS = 1 << 16
CONTEXT_CHARACTERS = 1 << 11
SLICES_PER_BATCH = 8


class InputError(Exception):
    """Something that the user can put right; `record` is its place in the request, if any."""

    def __init__(self, cause: str, record: int = 0) -> None:
        super().__init__(cause)
        self.record = record


def send(reply: Reply) -> None:
    assert sys.__stdout__ is not None
    print(json.dumps(reply, separators=(",", ":")), file=sys.__stdout__, flush=True)


def summary(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


class Progress:
    """As much of tqdm as a download uses. It gives whole lines, which survive mpirun and logs."""

    def __init__(self, desc: str, total: int | None = None, initial: int = 0, **_: Any) -> None:
        self.name, self.total, self.n = desc, total, initial
        self.last_note = time.monotonic()

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __getattr__(self, _: str) -> Callable[..., None]:
        """The rest of tqdm only draws."""
        return lambda *_, **__: None

    def update_transfer(self, _: int) -> None:
        """Without this, a Xet download makes a second bar for the same file."""

    def update(self, n: int = 1) -> None:
        self.n += n
        if time.monotonic() - self.last_note > PROGRESS_SECONDS:
            self.last_note = time.monotonic()
            total = f" of {self.total / 1e6:.0f}" if self.total else ""
            send({"note": f"{self.name}: {self.n / 1e6:.0f}{total} MB"})


def list_hub_files(name: str) -> tuple[set[str], str | None]:
    """The model's files, and why they are only the cached ones if the hub is out of reach."""
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        info = hub.model_info(name, timeout=HUB_TIMEOUT_SECONDS)
        return {file.rfilename for file in info.siblings or []}, None
    except (errors.HFValidationError, errors.GatedRepoError):
        raise
    except Exception as error:
        cached = hub.try_to_load_from_cache(name, "config.json")
        if not isinstance(cached, str):
            cached = hub.try_to_load_from_cache(name, "tokenizer.json")
        if not isinstance(cached, str):
            raise
        folder = Path(cached).parent
        return {str(file.relative_to(folder)) for file in folder.rglob("*")}, summary(error)


def explain_hub_error(name: str, error: Exception) -> str:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated; accept its terms on its hub page, then {log_in}"
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if isinstance(error, errors.HFValidationError):
        return f"{name} is neither a folder nor a valid hub name, such as openai-community/gpt2"
    if status in (401, 403, 404):
        return (
            f"{name} is not a folder, and the hub does not know it or denies access (HTTP "
            f"{status}); check the name, and for a private or gated model {log_in}"
        )
    if isinstance(error, OSError) and error.filename:
        return f"cannot store {name}: {summary(error)}; set HF_HOME to a writable folder"
    return (
        f"{name} is not a folder, nor whole in the cache, and the hub cannot be reached "
        f"({summary(error)}); connect to the network, or name a downloaded folder"
    )


def download(name: str, required: list[str], optional: list[str], weights: bool) -> Reply:
    import huggingface_hub as hub

    available, offline = list_hub_files(name)
    fetched: dict[str, Path] = {}

    def fetch(file: str) -> Path:
        if offline is None and not isinstance(hub.try_to_load_from_cache(name, file), str):
            send({"note": f"Downloading {name}: {file}"})
        progress: Any = Progress
        path = hub.hf_hub_download(
            name, file, local_files_only=offline is not None, tqdm_class=progress
        )
        return fetched.setdefault(file, Path(path))

    def require(file: str, cure: str) -> None:
        if file in available:
            return
        raise ConnectionError(offline) if offline else InputError(f"{name} has no {file}; {cure}")

    for file in required:
        require(file, "name a model in transformers' format")
    index = "model.safetensors.index.json"
    sharded = index in available and "model.safetensors" not in available
    if weights and not sharded:
        require("model.safetensors", "only safetensors are read, so save it with save_pretrained")
    for file in required + [file for file in optional if file in available]:
        fetch(file)
    if weights and sharded:
        for shard in sorted(set(json.loads(fetch(index).read_bytes())["weight_map"].values())):
            if not shard.endswith(".safetensors"):
                raise InputError(f"{name}'s index names {shard}; only safetensors are read")
            require(shard, "its upload is incomplete")
            fetch(shard)
    elif weights:
        fetch("model.safetensors")
    if not fetched:
        raise InputError(f"{name} has no tokenizer; name a model that has one")
    if offline:
        send({"note": f"Using the cached {name}, as the hub cannot be reached"})
    folder = next(iter(fetched.values())).parent
    return {"folder": str(folder), "files": list(fetched), "online": offline is None}


def read_slices(file: str) -> Iterator[tuple[str, str, str]]:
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
        raise InputError(f"{file}:{line}: is not UTF-8; save it as UTF-8") from None


def shared_length(text: str, beginning: str) -> int:
    """How many characters the two start with in common."""
    if text.startswith(beginning):
        return len(beginning)
    pairs = enumerate(zip(text, beginning, strict=False))
    return next((at for at, (ours, theirs) in pairs if ours != theirs), len(text))


class Session:
    """The requests. All but `download` need `load` first."""

    tokenizer: Any = None

    def download(self, name: str, required: list[str], optional: list[str], weights: bool) -> Reply:
        try:
            return download(name, required, optional, weights)
        except (InputError, ImportError):
            raise
        except Exception as error:
            raise InputError(explain_hub_error(name, error)) from None

    def load(self, folder: str) -> Reply:
        from transformers import AutoTokenizer

        try:
            self.tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False, local_files_only=True
            )
        except Exception as error:
            raise InputError(f"cannot load the tokenizer in {folder}: {summary(error)}") from None
        return {"size": max(self.tokenizer.get_vocab().values()) + 1}

    def encode(self, text: str) -> Reply:
        return {"tokens": self.tokenizer(text)["input_ids"]}

    def decode(self, tokens: list[int]) -> Reply:
        return {"text": self.tokenizer.decode(tokens, skip_special_tokens=True)}

    def text_file(self, file: str) -> Reply:
        probe = self.tokenizer("a", return_special_tokens_mask=True)
        added = probe["special_tokens_mask"]
        leading = added.index(0) if 0 in added else len(added)
        send({"piece": probe["input_ids"][:leading]})
        slices = read_slices(file)
        progress = Progress(Path(file).name, os.path.getsize(file))
        while batch := list(itertools.islice(slices, SLICES_PER_BATCH)):
            encoded = self._encode_with_offsets(["".join(texts) for texts in batch])
            for (before, own, after), (ids, offsets) in zip(batch, encoded, strict=True):
                first = len(before)
                end = first + len(own) if after else sys.maxsize
                tokens = zip(ids, offsets, strict=True)
                send({"piece": [token for token, (start, _) in tokens if first <= start < end]})
                progress.update(len(own.encode()))
        send({"piece": probe["input_ids"][leading + added.count(0) :]})
        return {}

    def records(self, records: list[dict[str, Any]], encoder_decoder: bool, keep: int) -> Reply:
        """Each record's tokens and labels, at most `keep` of each."""

        def having(field: str) -> dict[int, Any]:
            return {at: record[field] for at, record in enumerate(records) if field in record}

        samples = {at: (ids, ids) for at, ids in self._encode(having("text"), True).items()}
        prompts = self._encode(having("prompt"), True)
        for at, completion in self._encode(having("completion"), False).items():
            if self.tokenizer.eos_token_id is None:
                raise InputError("the tokenizer has no eos_token to end a completion with", at)
            prompt, target = prompts[at], [*completion, self.tokenizer.eos_token_id]
            if encoder_decoder:
                samples[at] = (prompt, target)
            else:
                samples[at] = (prompt + target, [UNSCORED] * len(prompt) + target)
        samples |= self._encode_chats(having("messages"))
        return {"samples": [[part[:keep] for part in samples[at]] for at in range(len(records))]}

    def _encode(self, texts: dict[int, str], special_tokens: bool) -> dict[int, list[int]]:
        if not texts:
            return {}
        encoded = self.tokenizer(list(texts.values()), add_special_tokens=special_tokens)
        return dict(zip(texts, encoded["input_ids"], strict=True))

    def _encode_with_offsets(self, texts: list[str]) -> list[tuple[list[int], list[Span]]]:
        if not texts:
            return []
        if not self.tokenizer.is_fast:
            raise InputError("text files and messages need a tokenizer that has a tokenizer.json")
        encoded = self.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True)
        return list(zip(encoded["input_ids"], encoded["offset_mapping"], strict=True))

    def _encode_chats(self, chats: dict[int, list[Message]]) -> dict[int, Sample]:
        rendered = {}
        for at, messages in chats.items():
            if not self.tokenizer.chat_template:
                raise InputError(
                    'the tokenizer has no chat template; use "prompt" and "completion", or set '
                    "data.tokenizer to a chat model's",
                    at,
                )
            try:
                rendered[at] = self._render_chat(messages)
            except Exception as error:
                cause = f"the chat template fails on these messages: {summary(error)}"
                raise InputError(cause, at) from None
        encoded = self._encode_with_offsets([text for text, _ in rendered.values()])
        samples = {}
        for (at, (_, spans)), (ids, offsets) in zip(rendered.items(), encoded, strict=True):
            labels = [
                token if any(start < last and end > first for first, last in spans) else UNSCORED
                for token, (start, end) in zip(ids, offsets, strict=True)
            ]
            samples[at] = (ids, labels)
        return samples

    def _render_chat(self, messages: list[Message]) -> tuple[str, list[Span]]:
        """The conversation's text, and the characters of the assistant's turns."""
        template = self.tokenizer.get_chat_template()
        if re.search(r"\{%-?\s*generation\s*-?%\}", template):
            from transformers.utils.chat_template_utils import render_jinja_template

            marked: Any = render_jinja_template(
                [messages],
                chat_template=template,
                return_assistant_tokens_mask=True,
                **self.tokenizer.special_tokens_map,
            )
            return marked[0][0], marked[1][0]

        def render(count: int, prompt: bool) -> str:
            return str(
                self.tokenizer.apply_chat_template(
                    messages[:count], tokenize=False, add_generation_prompt=prompt
                )
            )

        # Without marks, a turn is what it adds to the prompt that would have asked for it.
        text = render(len(messages), False)
        spans = []
        for turn, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            content = (message["content"] or "").strip()
            end = shared_length(text, render(turn + 1, False))
            if turn == 0:
                start = max(text.rfind(content, 0, end), 0)
            else:
                start = shared_length(text, render(turn, True))
            if content not in text[start:end]:
                raise ValueError(
                    f"it rewrites message {turn + 1}, so mark the assistant's turns in it with "
                    "{% generation %}"
                )
            spans.append((start, end))
        return text, spans


def main() -> None:
    # Tokenizers need no torch, and transformers takes seconds longer to import if it finds one.
    sys.modules["torch"] = None  # type: ignore[assignment]
    sys.stdout = sys.stderr  # whatever a library prints must not be taken for a reply
    session = Session()
    for line in sys.stdin.buffer:
        request = json.loads(line)
        try:
            send(getattr(session, request.pop("do"))(**request))
        except InputError as error:
            send({"error": str(error), "record": error.record})


if __name__ == "__main__":
    main()
