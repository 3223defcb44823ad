"""The matcher of stop strings agrees with decoding every prefix of a response, and does far less work."""

import random
from types import SimpleNamespace

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support.generation import find_stop_length
from verl_like.chat.stop_strings import Detokenizer, StopStringMatcher, find_stop_string

WORDS = ["a", "the", "then", "Observation:", "\n", "\n\n", "é", "été", "日本", "本語", "語", "🙂", "<|tool|>"]


def write_text(rng, num_words):
    return "".join(rng.choice(["", " "]) + word for word in rng.choices(WORDS, k=num_words))


def build_tokenizer(kind):
    """Byte-level BPE has tokens that straddle characters. SentencePiece has byte tokens, and drops a first space."""
    core = Tokenizer(models.BPE(byte_fallback=kind == "sentencepiece"))
    text = write_text(random.Random(0), 300)
    if kind == "byte-level":
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(vocab_size=285, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace()
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        core.decoder = decoders.Sequence(steps)
        trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=[f"<0x{byte:02X}>" for byte in range(256)])
        text = text.encode("ascii", "ignore").decode()
    trainer.show_progress = False
    core.train_from_iterator([text.replace("<|tool|>", "")], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, additional_special_tokens=["<|tool|>"])


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_it_finds_the_shortest_prefix_whose_text_has_a_stop_string(kind):
    tokenizer, rng, lengths = build_tokenizer(kind), random.Random(1), []
    assert "\ufffd" in tokenizer.decode(tokenizer.encode("日本語🙂")[:-1]) or kind == "byte-level"
    detokenizer = Detokenizer(tokenizer)
    for _ in range(400):
        token_ids = tokenizer.encode(text := write_text(rng, 12))
        starts = rng.choices(range(len(text)), k=rng.randint(1, 2))
        stops = [text[start : start + rng.randint(0, 9)] for start in starts] + [write_text(rng, 2)]
        lengths.append(expected := find_stop_length(tokenizer, token_ids, stops))
        num_resumed = rng.randrange(expected or len(token_ids))
        matcher = StopStringMatcher(detokenizer, stops, token_ids[:num_resumed])
        for end in range(num_resumed, len(token_ids) + 3, 3):  # Several tokens at a time, as with a draft.
            matcher.update(token_ids[num_resumed:end])
        assert matcher.stop_length == (expected and expected - num_resumed), (text, stops)
    assert None in lengths and len(set(lengths)) > 20


def test_work_is_linear_even_in_a_run_of_broken_characters():
    tokenizer, decoded = build_tokenizer("byte-level"), []

    def decode(token_ids, **options):
        decoded.append(len(token_ids))
        return tokenizer.decode(token_ids, **options)

    detokenizer = Detokenizer(SimpleNamespace(encode=tokenizer.encode, decode=decode))
    assert StopStringMatcher(detokenizer, ["zz"]).update(tokenizer.encode("the a ") * 500) is None
    assert len(decoded) < 10
    first_byte, *others = tokenizer.encode("☃")
    token_ids = [first_byte] * 500 + [first_byte, *others] * 2
    assert StopStringMatcher(detokenizer, ["☃☃"]).update(token_ids) == len(token_ids)
    assert sum(decoded) < 20 * len(token_ids)


def test_the_stop_string_of_a_text_is_the_one_that_starts_first():
    assert find_stop_string("one two three", ["three", "", "e t", "four"]) == (2, "e t")
    assert find_stop_string("one", ["", "two"]) is None
