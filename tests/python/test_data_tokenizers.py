"""The data script against the tokenizers' own output."""

import random

import pytest

from data_script import Script
from samples import IGNORED

WORDS = [
    "the",
    "quick",
    "naïve",
    "語",
    "言葉",
    "слово",
    "🙂",
    "1234",
    "\n",
    "\n\n",
    "  ",
    "it's",
    ".",
]
CHAT = [
    {"role": "system", "content": "the words"},
    {"role": "user", "content": "quick 語"},
    {"role": "assistant", "content": "quick"},
    {"role": "user", "content": "the"},
    {"role": "assistant", "content": "naïve 🙂"},
]
HEADER = "{% for m in messages %}<s>{{ m.role }}\n"
PROMPT = "{% if add_generation_prompt %}<s>assistant\n"
TEMPLATES = {
    "plain": HEADER + "{{ m.content }}</s>{% endfor %}" + PROMPT + "{% endif %}",
    "closing": HEADER + "{{ m.content }}</s>{% endfor %}" + PROMPT + "{% else %}.{% endif %}",
    "marked": HEADER + "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
    "{% endgeneration %}{% else %}{{ m.content }}{% endif %}</s>{% endfor %}",
    "rewriting": HEADER + "{% if loop.last %}{{ m.content }}{% endif %}</s>{% endfor %}",
    "raising": "{{ raise_exception('roles must alternate') }}",
}


def words(count):
    return " ".join(random.Random(0).choices(WORDS, k=count))


@pytest.fixture(scope="module")
def script():
    with Script() as script:
        yield script


@pytest.fixture
def load(script, tmp_path):
    """Loads a new tokenizer into the script, and gives the same one to compare with."""
    import tokenizers
    import transformers
    from tokenizers import decoders, pre_tokenizers, processors, trainers

    def load(kind="byte-level", template=None):
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        if kind == "byte-level":
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            backend.decoder = decoders.ByteLevel()
        else:
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        trainer = trainers.BpeTrainer(
            vocab_size=320,
            special_tokens=["<s>", "</s>"],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator([words(500)], trainer)
        backend.post_processor = processors.TemplateProcessing(
            single="<s> $A" if kind == "byte-level" else "$A </s>",
            special_tokens=[("<s>", 0), ("</s>", 1)],
        )
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
        )
        tokenizer.save_pretrained(tmp_path)
        assert script.ask("load", folder=tmp_path)["size"] == len(tokenizer)
        return tokenizer

    return load


def encode(script, *records, encoder_decoder=False, keep=1000):
    return script.ask("records", records=records, encoder_decoder=encoder_decoder, keep=keep)


@pytest.mark.parametrize("kind", ["byte-level", "metaspace"])
def test_text_in_slices_equals_the_whole(script, load, tmp_path, kind):
    tokenizer, text = load(kind), words(50_000)
    (tmp_path / "a.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert script.ask("text_file", file=tmp_path / "a.txt")["pieces"] == tokenizer.encode(text)


def test_text_that_is_not_utf8(script, load, tmp_path):
    load()
    (tmp_path / "a.txt").write_bytes(b"one\r\ntwo\r\ncaf\xe9\r\n")
    assert "a.txt:3: is not UTF-8" in script.ask("text_file", file=tmp_path / "a.txt")["error"]


def test_texts_and_pairs(script, load):
    tokenizer = load()
    pair = {"prompt": "the qui", "completion": "ck 語"}
    prompt = tokenizer.encode("the qui")
    target = [*tokenizer.encode("ck 語", add_special_tokens=False), tokenizer.eos_token_id]
    assert encode(script, pair, {"text": "the qui"})["samples"] == [
        [prompt + target, [IGNORED] * len(prompt) + target],
        [prompt, prompt],
    ]
    assert encode(script, pair, encoder_decoder=True, keep=3)["samples"] == [
        [prompt[:3], target[:3]]
    ]


def test_prompts_round_trip(script, load):
    tokenizer = load()
    tokens = script.ask("encode", text="naïve 語")["tokens"]
    assert tokens == tokenizer.encode("naïve 語")
    assert script.ask("decode", tokens=[*tokens, tokenizer.eos_token_id])["text"] == "naïve 語"


@pytest.mark.parametrize(
    ("template", "scored"),
    [
        ("plain", "quick</s>naïve 🙂</s>"),
        ("closing", "quick</s>naïve 🙂</s>."),
        ("marked", "quicknaïve 🙂"),
    ],
)
def test_only_the_assistant_is_scored(script, load, template, scored):
    tokenizer = load(template=TEMPLATES[template])
    [[tokens, labels]] = encode(script, {"messages": CHAT})["samples"]
    assert tokens == tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert all(label in (token, IGNORED) for token, label in zip(tokens, labels, strict=True))
    assert tokenizer.decode([label for label in labels if label != IGNORED]) == scored


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("rewriting", "rewrites message 3"),
        ("raising", "must alternate"),
        (None, "no chat template"),
    ],
)
def test_template_that_cannot_serve(script, load, template, cause):
    load(template=TEMPLATES.get(template))
    reply = encode(script, {"text": "the"}, {"messages": CHAT})
    assert cause in reply["error"] and reply["record"] == 1


def test_a_folders_own_code_is_never_run(script, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "tokenizer_config.json").write_text(
        '{"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", null]}}'
    )
    assert "cannot load the tokenizer" in script.ask("load", folder=tmp_path)["error"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_real_tokenizer(script, tmp_path, name):
    import transformers

    files = ["tokenizer.json", "tokenizer_config.json"]
    fetched = script.ask("download", name=name, required=["config.json"], optional=files, weights=0)
    if "error" in fetched:
        pytest.skip(f"needs the hub: {fetched['error']}")
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(fetched["folder"]), words(50_000)
    script.ask("load", folder=fetched["folder"])
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    assert script.ask("text_file", file=tmp_path / "a.txt")["pieces"] == tokenizer.encode(text)
    if tokenizer.chat_template:
        [[tokens, labels]] = encode(script, {"messages": CHAT})["samples"]
        assert tokens == tokenizer.apply_chat_template(CHAT)["input_ids"]
        scored = tokenizer.decode([label for label in labels if label != IGNORED])
        assert scored == "quick<|im_end|>\nnaïve 🙂<|im_end|>\n"
