"""Renders a conversation through the chat template, and finds the assistant's turns in it."""

import datetime
import json
import os
import re
from typing import Any

from tokenizer import Span, encode_with_offsets

Message = dict[str, Any]

GENERATION_TAG = re.compile(r"\{%-?\s*generation\s*-?%\}")
# Added to a message, to find where it ends in the rendered text.
SENTINEL = "ACTORPPSENTINEL"
ADVICE = "so mark the assistant's turns in it with {% generation %}, in data.chat_template"


def pin_date(date: str) -> None:
    """From now on a template's strftime_now gives the start of that day."""
    from transformers.utils import chat_template_utils

    class Pinned(datetime.datetime):
        @classmethod
        def now(cls, tz: datetime.tzinfo | None = None) -> "Pinned":
            return cls.fromisoformat(date)

    chat_template_utils.datetime = Pinned


def shared_length(first: str, second: str) -> int:
    """How many characters the two start with in common."""
    return len(os.path.commonprefix([first, second]))


class Conversation:
    def __init__(self, tokenizer: Any, messages: list[Message], variables: dict[str, Any]) -> None:
        """`variables` are the template's: tools, documents and chat_template_kwargs."""
        self.tokenizer = tokenizer
        self.template = tokenizer.get_chat_template(tools=variables.get("tools"))
        self.variables = tokenizer.special_tokens_map | variables
        # As in apply_chat_template, a null is an absent field.
        self.messages = [{k: v for k, v in m.items() if v is not None} for m in messages]
        self.turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        self.has_tags = bool(GENERATION_TAG.search(self.template))
        self.text, self.tagged = self._render(self.messages, tags=self.has_tags)

    def reads(self, name: str) -> bool:
        return re.search(rf"\b{re.escape(name)}\b", self.template) is not None

    def prompt(self, messages: int) -> str:
        """What asks for an answer to the first `messages`."""
        return self._render(self.messages[:messages], prompt=True)[0]

    def scored_spans(self, scored: list[bool]) -> list[tuple[Message, Span]]:
        """The characters of each assistant's message for which `scored` is true."""
        if not self.has_tags:
            return [(self.messages[at], self._find_turn(at)) for at in self.turns if scored[at]]
        turns = self.turns
        if self.reads("weight") and len(self.tagged) < len(turns):
            turns = [at for at in turns if self.messages[at].get("weight") != 0]
        if len(self.tagged) == len(turns):
            pairs = zip(turns, self.tagged, strict=True)
            return [(self.messages[at], span) for at, span in pairs if scored[at]]
        if not all(scored[at] for at in self.turns):
            raise ValueError(
                'a "weight" of 0 needs one {% generation %} block for each of the assistant\'s '
                f"{len(self.turns)} messages, and it has {len(self.tagged)}"
            )
        return [({}, span) for span in self.tagged]

    def _render(
        self, messages: list[Message], prompt: bool = False, tags: bool = False
    ) -> tuple[str, list[Span]]:
        from transformers.utils.chat_template_utils import render_jinja_template

        texts, spans = render_jinja_template(
            [messages],
            chat_template=self.template,
            add_generation_prompt=prompt,
            return_assistant_tokens_mask=tags,
            **self.variables,
        )
        return texts[0], spans[0] if tags else []

    def _find_turn(self, turn: int) -> Span:
        """A turn is what it adds to the prompt that asks for it.

        Templates render earlier messages otherwise as a conversation grows, so the renderings are
        compared only from the end of the message before the turn.
        """
        messages = list(self.messages)
        if turn > 0 and not messages[turn - 1].get("tool_calls"):
            before = messages[turn - 1]
            messages[turn - 1] = before | {"content": before.get("content", "") + SENTINEL}

        def tail(count: int, prompt: bool = False) -> str:
            return self._render(messages[:count], prompt)[0].rpartition(SENTINEL)[2]

        whole, as_last = tail(len(messages)), tail(turn + 1)
        content = messages[turn].get("content", "").strip()
        if turn > 0:
            start = shared_length(whole, tail(turn, prompt=True))
        else:
            start = max(whole.rfind(content, 0, len(as_last)), 0)
        end = len(as_last)
        if not whole.startswith(as_last):
            # The turn is rendered otherwise when it is the last. It ends before the next content.
            after = messages[turn + 1]
            messages[turn + 1] = after | {"content": "\0" + after.get("content", "")}
            end = self._end_of_turn(whole[: shared_length(whole, tail(len(messages)))], start, turn)
        # Templates drop the reasoning of earlier turns, and never the answer.
        answer = content.rpartition("</think>")[2].strip()
        forms = (answer, json.dumps(answer, ensure_ascii=False)[1:-1])
        found = end > start and any(form in whole[start:end] for form in forms)
        if not found or not self.text.endswith(whole):
            raise ValueError(f"it rewrites message {turn + 1}, {ADVICE}")
        offset = len(self.text) - len(whole)
        return offset + start, offset + end

    def _end_of_turn(self, text: str, start: int, turn: int) -> int:
        """After the text that closes an assistant's turn; 0 if there is none."""
        question = {"role": "user", "content": "?"}
        exchange = [question, {"role": "assistant", "content": SENTINEL}]
        last, earlier = (
            self._render(messages)[0].rpartition(SENTINEL)[2]
            for messages in (exchange, [*exchange, question])
        )
        # The whole tokens that both share, or else the first of an earlier turn's.
        [(_, offsets)] = encode_with_offsets(self.tokenizer, [earlier])
        ends = [end for _, end in offsets if earlier[:end].strip()]
        shared = [end for end in ends if end <= shared_length(last, earlier)]
        closing = earlier[: max(shared or ends[:1], default=0)]
        end = start
        for _ in range(1 + self.messages[turn].get("content", "").count(closing)):
            if not closing or (end := text.find(closing, end)) < 0:
                return 0
            end += len(closing)
        return end
