"""What actorpp asks of Hugging Face's libraries: downloads, tables, tokenizers and templates.

The build packs this folder into one file, actorpp_data.py.

Each line of standard input is a JSON request: "do" names a method of Session, and the other fields
are its arguments. Each line of standard output is a JSON reply. A request may give any number of
{"note": line for the user} and {"piece": tokens, "done": share of the work}, and ends with its
result, with {"error": cause} for bad input, or with {"failure": cause} for what may pass.
"""

import json
import os
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

import chat
import first_conversion
import hub
import tokenizer
import unpacking
from records import Record, RecordEncoder, require_template, template_failure
from replies import InputError, Reply, TransientError, send
from text_file import encode_text_file

LEAST_TRANSFORMERS = 5


class Session:
    """The requests. All but `download` and `unpack` need `load` first."""

    tokenizer: Any = None

    def download(self, name: str, revision: str, patterns: list[str], weights: bool) -> Reply:
        require_transformers()
        return {"folder": str(hub.download(name, revision, patterns, weights))}

    def unpack(self, to: str, **source: str) -> Reply:
        unpacking.unpack(unpacking.Source(**source), Path(to))
        return {}

    def load(
        self, folder: str, model_type: str = "", date: str = "", threads: bool = True
    ) -> Reply:
        require_transformers()
        if not threads:
            os.environ["TOKENIZERS_PARALLELISM"] = "false"
        self.tokenizer = tokenizer.load(folder, model_type)
        if date:
            chat.pin_date(date)
        return {"size": max(self.tokenizer.get_vocab().values()) + 1}

    def save(self, source: str, to: str, model_type: str, chat_template: str) -> Reply:
        if chat_template:
            self.tokenizer.chat_template = tokenizer.read_template(chat_template)
        tokenizer.save(self.tokenizer, Path(source), Path(to), model_type)
        names = ("bos_token_id", "eos_token_id", "pad_token_id")
        ids = {name: getattr(self.tokenizer, name) for name in names}
        return ids | {"added_tokens": sorted(self.tokenizer.added_tokens_decoder)}

    def encode(self, text: str, as_message: bool = False) -> Reply:
        if not as_message:
            return {"tokens": self.tokenizer(text)["input_ids"]}
        require_template(self.tokenizer)
        messages = [{"role": "user", "content": text}]
        try:
            encoded = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        except Exception as error:
            raise template_failure(error, 0) from None
        return {"tokens": encoded["input_ids"]}

    def decode(self, tokens: list[int], special: bool = False) -> Reply:
        return {"text": self.tokenizer.decode(tokens, skip_special_tokens=not special)}

    def text_file(self, file: str, name: str = "") -> Reply:
        for piece, done in encode_text_file(self.tokenizer, file, name or file):
            send({"piece": piece, "done": done})
        return {}

    def records(
        self, records: list[Record], conversion: int, encoder_decoder: bool, keep: int
    ) -> Reply:
        """Each record's tokens and labels, at most `keep` of each."""
        encoder = RecordEncoder(self.tokenizer, encoder_decoder)
        if conversion == 1:
            samples = first_conversion.encode(self.tokenizer, records, encoder_decoder)
        else:
            samples = encoder.encode(records)
        return {
            "samples": [[part[:keep] for part in samples[at]] for at in range(len(records))],
            "remarks": encoder.remarks,
            "end_of_turn_tokens": sorted(encoder.end_of_turn_tokens),
        }


def require_transformers() -> None:
    """It also brings a huggingface_hub that is new enough."""
    version = metadata.version("transformers")
    if int(version.split(".")[0]) < LEAST_TRANSFORMERS:
        raise InputError(
            f"{sys.executable} has transformers {version}, and actorpp needs "
            f"{LEAST_TRANSFORMERS}.0 or later; upgrade it, or name another Python in ACTORPP_PYTHON"
        )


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
        except TransientError as error:
            send({"failure": str(error)})


if __name__ == "__main__":
    main()
