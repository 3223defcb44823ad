"""Models with random weights, for trials on a machine that has no other."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from verl_like.models.loading import quiet_transformers

_UNKNOWN, _END, _ANSWER = _SPECIAL = "<unk>", "</s>", "<answer>"
_TEMPLATE = (
    "{% for m in messages %}{{ m['content'] }}{% endfor %}{% if add_generation_prompt %}" + _ANSWER + "{% endif %}"
)


def save_random_model(
    directory: Path, family: str, alphabet: str, seed: int = 0, device: str = "cpu", **shape: Any
) -> None:
    """Write a model of that `model_type`, and a tokenizer with one token for each character of the alphabet.

    `shape` has the entries of its config. A larger `vocab_size` is filled with words that decode to their ids.
    An accelerator `device` draws a large model's weights sooner, and not by `seed`.
    """
    words = [*_SPECIAL, *alphabet]
    words += [f"[{number}]" for number in range(len(words), shape.pop("vocab_size", 0))]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, _UNKNOWN))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    names = {"unk_token": _UNKNOWN, "eos_token": _END, "pad_token": _END, "additional_special_tokens": [_ANSWER]}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=_TEMPLATE, **names)
    tokenizer.save_pretrained(directory)

    config = transformers.AutoConfig.for_model(family, vocab_size=len(words), eos_token_id=words.index(_END), **shape)
    with quiet_transformers(), torch.random.fork_rng(devices=[]), torch.device(device):
        torch.default_generator.manual_seed(seed)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
