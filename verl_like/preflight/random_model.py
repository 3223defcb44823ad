"""Writes models with random weights, for smoke tests and benchmarks that download nothing."""

from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from verl_like.models.loading import quiet_transformers

_UNK = "<unk>"
_EOS = "</s>"
_GENERATION_PROMPT = "<answer>"
_CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m['content'] }}{% endfor %}{% if add_generation_prompt %}"
    + _GENERATION_PROMPT
    + "{% endif %}"
)


def save_random_model(
    directory: Path, model_type: str, alphabet: str, seed: int = 0, device: str = "cpu", **config_kwargs: Any
) -> None:
    """Write a model of that `model_type`, and a tokenizer with one token for each character of the alphabet.

    `config_kwargs` go to its Transformers config. A larger `vocab_size` is padded with tokens that decode to their ids.
    An accelerator `device` initializes a large model sooner, but `seed` then has no effect.
    """
    vocab = [_UNK, _EOS, _GENERATION_PROMPT, *alphabet]
    vocab += [f"[{token_id}]" for token_id in range(len(vocab), config_kwargs.pop("vocab_size", 0))]
    backend = Tokenizer(models.WordLevel({token: token_id for token_id, token in enumerate(vocab)}, _UNK))
    backend.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    backend.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_CHAT_TEMPLATE,
        unk_token=_UNK,
        eos_token=_EOS,
        pad_token=_EOS,
        additional_special_tokens=[_GENERATION_PROMPT],
    )
    tokenizer.save_pretrained(directory)

    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=len(vocab), eos_token_id=vocab.index(_EOS), **config_kwargs
    )
    with quiet_transformers(), torch.random.fork_rng(devices=[]), torch.device(device):
        torch.default_generator.manual_seed(seed)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
