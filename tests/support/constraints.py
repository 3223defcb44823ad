"""Constraints for tests, their oracle, and tokenizers of each kind that can write any text."""

import json
import re
import shutil
import string

import jsonschema
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tests.support import tiny
from verl_like.chat.constraints import build_constraint

ORDER = {
    "type": "object",
    "properties": {
        "item": {"enum": ["mug", "café 語", 'a "b"']},
        "count": {"type": "integer", "minimum": 1, "maximum": 250},
        "code": {"type": "string", "pattern": "^[A-C]\\d{2}$"},
        "note": {"type": ["string", "null"], "maxLength": 4},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "maxItems": 3},
    },
    "required": ["item", "count", "code"],
    "additionalProperties": False,
    "$defs": {"size": {"anyOf": [{"type": "boolean"}, {"const": {"cm": 2}}]}},
}
SCHEMA = build_constraint("json_schema", ORDER)
REGEX = build_constraint("regex", r"[a-c ]{2,5}(é|語)\d{1,3}/(yes|no)")
CHOICE = build_constraint("choice", ["yes", "yes, twice", " no", "n/a (語)", 'say "a|b"\n', "</s>"])
VOCAB_SIZE = 384  # The tokenizers have fewer tokens, as a real one has fewer than its model's head.

_CORPUS = [json.dumps(ORDER, ensure_ascii=False), 'yes no yes, twice {"item": "mug", "count": 12} a cab', "a b c"] * 3


def fits(constraint, text):
    """The oracle: jsonschema, Python's regular expressions, or a list's membership."""
    if constraint.kind == "regex":
        return bool(re.fullmatch(constraint.value, text))
    if constraint.kind == "choice":
        return text in constraint.value
    try:
        return jsonschema.Draft202012Validator(constraint.value).is_valid(json.loads(text))
    except ValueError:
        return False


def byte_level_tokenizer(template=tiny.TEMPLATE):
    """GPT-2's kind, with tokens of several characters and of parts of one."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=340, special_tokens=tiny.SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(_CORPUS, trainer)
    return _wrap(core, template)


def sentencepiece_tokenizer():
    """Llama 2's kind: it puts a space before a text and drops it again, and falls back on bytes."""
    merges = [("▁", "a"), ("▁", "y"), ("e", "s"), ("▁y", "es"), ("▁", "{"), ('"', ":"), ("▁", '"'), ("▁", "▁")]
    pieces = [*tiny.SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_lowercase, *'{}":']
    vocabulary = {piece: index for index, piece in enumerate([*pieces, *map("".join, merges)])}
    core = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return _wrap(core, tiny.TEMPLATE)


def _wrap(core, template):
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, additional_special_tokens=tiny.SPECIAL[3:], **names
    )


def save_model(model_path, directory, family="qwen3", template=tiny.TEMPLATE, **changes):
    """Copy a random model of the `model_path` fixture, and give it the byte-level tokenizer."""
    shutil.copytree(model_path(family, vocab_size=VOCAB_SIZE, **changes), directory)
    byte_level_tokenizer(template).save_pretrained(directory)
    return str(directory)
