"""The table of tokens' bytes gives the text that the tokenizer itself does."""

import random
from array import array

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support import tiny
from verl_like.chat.detokenizer import Detokenizer

TEXT = "Ünïcode  text , 漢字 and \U0001f600 aren't\tplain .\n"


def wrap(core, **options):
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", **options)
    tokenizer.add_tokens(["<think>", "  two words", "é字", "Ġa"])
    return tokenizer


def byte_level(**options):
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġthe", "Ã©", "ðŁ", "ĊĊ"]
    vocab = {token: index for index, token in enumerate(tokens)}
    core = Tokenizer(models.WordPiece(vocab, continuing_subword_prefix="") if options else models.BPE(vocab, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return wrap(core, **options)


def sentencepiece(*last_steps):
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcé字", "▁▁", "▁the"]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *last_steps]
    )
    return wrap(core)


@pytest.mark.parametrize(
    ("build", "has_table"),
    [
        (byte_level, True),
        (sentencepiece, True),
        (lambda: sentencepiece(decoders.Strip(" ", 1, 0)), True),
        (lambda: sentencepiece(decoders.Strip(" ", 0, 1)), False),
        (lambda: byte_level(clean_up_tokenization_spaces=True, unk_token="!"), False),
        (tiny.tokenizer, False),
    ],
    ids=["byte-level", "gemma", "llama-2", "other-steps", "clean-up", "word-level"],
)
def test_any_ids_decode_as_by_the_tokenizer(build, has_table):
    tokenizer, generator = build(), random.Random(0)
    detokenizer, size = Detokenizer(tokenizer), len(tokenizer)
    assert bool(detokenizer.table) == has_table
    samples = [[], tokenizer.encode(TEXT)]
    for first in (-3, size - 16):  # Broken characters, and then mostly whole ones. Both reach past the vocabulary.
        samples += [generator.choices(range(first, size + 3), k=generator.randrange(8, 20)) for _ in range(150)]
    for token_ids in samples:
        hidden, skips = frozenset(generator.choices(range(size - 8, size), k=2)), generator.random() < 0.5
        shown = [token for token in token_ids if token >= 0 and token not in hidden]
        if has_table or any(token < size - 1 for token in shown):
            expected = tokenizer.decode(shown, skip_special_tokens=skips)
            assert detokenizer.decode(array("q", token_ids), hidden, skips) == expected
