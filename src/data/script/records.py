"""Turns records into tokens and labels, as TRL's SFTTrainer does. docs/data.md has the rules."""

import collections
import json
import os
from typing import Any

from chat import Conversation, Message
from replies import InputError, summary
from tokenizer import Span, added_around, encode_with_offsets

Record = dict[str, Any]
BLANK: tuple[object, ...] = (None, "", [], {})
Sample = tuple[list[int], list[int]]

UNSCORED = -100
# transformers hands a template the reasoning under each of these names.
REASONING = ("reasoning_content", "thinking", "reasoning")


def require_template(tokenizer: Any, record: int = 0) -> None:
    if not tokenizer.chat_template:
        raise InputError(
            "the tokenizer has no chat template; name one in data.chat_template, set "
            'data.tokenizer to a chat model\'s, or use "prompt" and "completion"',
            record,
        )


def template_failure(error: Exception, record: int) -> InputError:
    return InputError(f"the chat template fails on these messages: {summary(error)}", record)


def require_eos(tokenizer: Any, record: int) -> None:
    if tokenizer.eos_token_id is None:
        raise InputError("the tokenizer has no eos_token to end a completion with", record)


def having(records: list[Record], field: str) -> dict[int, Any]:
    return {at: record[field] for at, record in enumerate(records) if field in record}


def encode_all(tokenizer: Any, texts: dict[int, str], special_tokens: bool) -> dict[int, list[int]]:
    if not texts:
        return {}
    encoded = tokenizer(list(texts.values()), add_special_tokens=special_tokens)
    return dict(zip(texts, encoded["input_ids"], strict=True))


def tokens_within(offsets: list[Span], span: Span) -> list[int]:
    """The places of the tokens that overlap the span."""
    return [at for at, (start, end) in enumerate(offsets) if start < span[1] and end > span[0]]


class RecordEncoder:
    """Encodes one batch of records."""

    def __init__(self, tokenizer: Any, encoder_decoder: bool) -> None:
        self.tokenizer = tokenizer
        self.encoder_decoder = encoder_decoder
        self.leading, self.trailing = added_around(tokenizer)
        self.added_tokens = tokenizer.added_tokens_decoder
        # What the user should hear, each as the end of "N records ...".
        self.remarks: collections.Counter[str] = collections.Counter()
        self.end_of_turn_tokens: set[int] = set()

    def encode(self, records: list[Record]) -> dict[int, Sample]:
        return self._texts(records) | self._pairs(records) | self._conversations(records)

    def _plain(self, texts: dict[int, str]) -> dict[int, list[int]]:
        return encode_all(self.tokenizer, texts, special_tokens=False)

    def _ended(self, texts: dict[int, str]) -> dict[int, list[int]]:
        """With one EOS at the end."""
        eos, eos_id = self.tokenizer.eos_token, self.tokenizer.eos_token_id
        if eos_id is None:
            return self._plain(texts)
        bare = {at: text.removesuffix(eos) for at, text in texts.items()}
        if self.tokenizer.split_special_tokens:
            return {at: [*ids, eos_id] for at, ids in self._plain(bare).items()}
        return self._plain({at: text + eos for at, text in bare.items()})

    def _opened(self, ids: list[int]) -> list[int]:
        """With the tokenizer's BOS, unless the text brought its own."""
        return ids if ids[: len(self.leading)] == self.leading else self.leading + ids

    def _closed(self, ids: list[int]) -> list[int]:
        return ids if ids[len(ids) - len(self.trailing) :] == self.trailing else ids + self.trailing

    def _texts(self, records: list[Record]) -> dict[int, Sample]:
        texts = having(records, "text")
        if texts and self.tokenizer.eos_token_id is None:
            self.remarks["end in no EOS, as the tokenizer has none"] += len(texts)
        samples = {}
        for at, ids in self._ended(texts).items():
            tokens = self._closed(self._opened(ids)) if texts[at] else []
            samples[at] = (tokens, tokens)
        return samples

    def _pairs(self, records: list[Record]) -> dict[int, Sample]:
        prompts, completions = having(records, "prompt"), having(records, "completion")
        if prompts:
            require_eos(self.tokenizer, min(prompts))
        prompt_ids = {at: self._opened(ids) for at, ids in self._plain(prompts).items()}
        if self.encoder_decoder:
            targets = self._ended(completions)
            return {at: (self._closed(prompt_ids[at]), targets[at]) for at in prompts}

        samples = {}
        for at, ids in self._ended({at: prompts[at] + completions[at] for at in prompts}).items():
            tokens = self._closed(self._opened(ids))
            shared = len(os.path.commonprefix([prompt_ids[at], tokens[:-1]]))
            if shared < len(prompt_ids[at]):
                self.remarks[
                    "have a token that joins the prompt's end to the completion's start; it is "
                    "scored, and a prompt alone gives another. Move a trailing space to the "
                    "completion"
                ] += 1
            samples[at] = (tokens, [UNSCORED] * shared + tokens[shared:])
        return samples

    def _conversations(self, records: list[Record]) -> dict[int, Sample]:
        rendered, prompts = {}, {}
        for at in having(records, "messages"):
            require_template(self.tokenizer, at)
            try:
                conversation = self._conversation(records[at], at)
                asked, scored = records[at].get("prompt_messages", 0), records[at]["scored"]
                if asked and all(scored[turn] for turn in conversation.turns if turn >= asked):
                    prompts[at] = conversation.prompt(asked)
                    spans = [(conversation.messages[-1], (0, len(conversation.text)))]
                else:
                    spans = conversation.scored_spans(scored)
                rendered[at] = conversation.text, spans
            except InputError:
                raise
            except Exception as error:
                raise template_failure(error, at) from None
        encoded = encode_with_offsets(self.tokenizer, [text for text, _ in rendered.values()])
        prompt_ids = self._plain(prompts)
        samples = {}
        for (at, (_, spans)), (ids, offsets) in zip(rendered.items(), encoded, strict=True):
            labels = [UNSCORED] * len(ids)
            ends = []
            for message, span in spans:
                places = tokens_within(offsets, span)
                if at in prompts:
                    places = list(range(len(os.path.commonprefix([prompt_ids[at], ids])), len(ids)))
                for place in places:
                    labels[place] = ids[place]
                ends.append(self._note_end_of_turn(message, [ids[place] for place in places]))
            if not any(ends):
                self.remarks[
                    "score no special token at the end of a turn, so they do not teach the model "
                    "to stop; check the chat template"
                ] += 1
            samples[at] = (ids, labels)
        return samples

    def _conversation(self, record: Record, at: int) -> Conversation:
        """The record's "json" is the file's own text, so a template sees its keys in order."""
        fields = json.loads(record["json"])
        messages = [
            {name: value for name, value in message.items() if name not in record["ignored"]}
            | {"role": message["role"].lower()}
            for message in fields[record["messages"]]
        ]
        variables: dict[str, Any] = {}
        for name, field in record["variables"].items():
            value = fields[field]
            # Tables keep such fields as JSON in a string.
            try:
                value = json.loads(value) if isinstance(value, str) and value else value
            except ValueError as error:
                raise InputError(f'"{field}" is a string, but not JSON: {error}', at) from None
            if value:
                variables |= value if name == "chat_template_kwargs" else {name: value}
        conversation = Conversation(self.tokenizer, messages, variables)

        names = {name for each in messages for name, value in each.items() if value not in BLANK}
        names -= {"role", "content", "tool_call_id", *record["weights"]}
        if any(conversation.reads(name) for name in REASONING):
            names -= set(REASONING)
        for name in sorted(names | variables.keys()):
            if conversation.reads(name):
                continue
            if name in ("tool_calls", "function_call"):
                raise InputError(
                    f'the chat template never reads "{name}", so the calls would not be learnt; '
                    "name a template that does in data.chat_template",
                    at,
                )
            self.remarks[f"have {json.dumps(name[:40])}, which the chat template never reads"] += 1
        return conversation

    def _note_end_of_turn(self, message: Message, turn: list[int]) -> bool:
        """Whether the turn ends in a token of the template's, at which generation should stop."""
        last = next((id for id in reversed(turn) if self.tokenizer.decode([id]).strip()), None)
        token = self.added_tokens.get(last)
        if last is None or token is None:
            return False
        own = message.get("tool_calls") or token.content in message.get("content", "")
        if own and not token.special:
            return False
        self.end_of_turn_tokens.add(last)
        return True
