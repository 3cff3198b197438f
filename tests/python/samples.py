"""Token samples for the oracle's tiny models."""

import random

VOCAB_SIZE = 259
SEQ_LEN = 16
IGNORED = -100
PAD_TOKEN = 5
# No sample holds it unless a test puts it there.
POISON_TOKEN = VOCAB_SIZE - 1


def tokens(count, generator):
    """Half come from a few low ids, so that rows of the embedding are used more than once."""
    return [generator.randrange(generator.choice([8, POISON_TOKEN])) for _ in range(count)]


def decoder_sample(length, scored, generator):
    """Scores its last `scored` tokens; `length` - 1 at most."""
    ids = tokens(length, generator)
    return {"input_ids": ids, "labels": [IGNORED] * (length - scored) + ids[length - scored :]}


def pair_sample(source_length, target_length, generator):
    return {
        "input_ids": tokens(source_length, generator),
        "labels": tokens(target_length, generator),
    }


def ragged_samples(encoder_decoder, count=21, seed=0):
    """The default count makes a third batch of 8 run on into the next epoch."""
    generator = random.Random(seed)
    samples = []
    for index in range(count):
        length = generator.randint(3, SEQ_LEN)
        if encoder_decoder:
            sample = pair_sample(length, generator.randint(2, SEQ_LEN), generator)
        else:
            sample = decoder_sample(length, generator.randint(2, length - 1), generator)
        if index % 4 == 1:
            sample["labels"][-2] = IGNORED
        if index % 4 == 2 and not encoder_decoder:
            del sample["labels"]
        samples.append(sample)
    return samples


def preference_pairs(count=21, seed=0):
    """For the bytes tokenizer."""
    generator = random.Random(seed)

    def text(least, most):
        return "".join(generator.choices("abcdefgh XYZ?", k=generator.randint(least, most)))

    return [
        {"prompt": text(1, 6), "chosen": text(2, 10), "rejected": text(1, 10)} for _ in range(count)
    ]


def sequences_of(pair, encoder_decoder):
    prompt = list(pair["prompt"].encode())
    answers = [list(pair[side].encode()) for side in ("chosen", "rejected")]
    if encoder_decoder:
        return [{"input_ids": prompt, "labels": answer} for answer in answers]
    unscored = [IGNORED] * len(prompt)
    return [{"input_ids": prompt + answer, "labels": unscored + answer} for answer in answers]
