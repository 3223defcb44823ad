"""The chat templates that TRL ships, each on a byte-level tokenizer that has its control tokens."""

import importlib.util
import re
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from verl_like.chat.template import ChatTemplate

_TRL = importlib.util.find_spec("trl")
_FILES = {file.stem: file for file in Path(_TRL.origin).parent.glob("chat_templates/*.jinja")} if _TRL else {}
NAMES = sorted(_FILES)
BOS, END_OF_TEXT = "<|bos|>", "<|endoftext|>"

_CONTROL_TOKEN = re.compile(
    r"""<[|｜][\w/▁]+[|｜]?>|<\w+\|>|<\|"\|>|\[/?[A-Z_]{3,}\]|<(?:start|end)_of_\w+>"""
    r"|</?(?:s|sop|think|assistant|tool_call|tool_response|arg_key|arg_value)>"
)
# The tokens at which each family's released models stop, by the start of its templates' names. The first is the EOS.
_STOP_TOKENS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "diffusion_gemma": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma4": ["<eos>", "<turn|>", "<|tool_response>"],
    "gemma": ["<eos>", "<end_of_turn>"],
    "glm": [END_OF_TEXT, "<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", END_OF_TEXT, "<|call|>"],
    "idefics": ["<end_of_utterance>"],
    "smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["〈|EOS|〉", "</assistant>"],
    "llama3": ["<|eot_id|>", "<|eom_id|>"],
    "llava": ["</s>"],
    "mistral": ["</s>"],
    "muse": ["<|eot|>"],
    "olmo3": [END_OF_TEXT, "<|im_end|>"],
    "phi3": [END_OF_TEXT, "<|end|>"],
    "phi4_mini": [END_OF_TEXT, "<|end|>"],
    "": ["<|im_end|>", END_OF_TEXT],
}
# They cross the end of a generation prompt, as a real vocabulary's do.
_MERGES = [("Ċ", "Ċ"), ("Ġ", "I")]


def source(name):
    return _FILES[name].read_text(encoding="utf-8")


def stop_tokens(name):
    return next(tokens for family, tokens in _STOP_TOKENS.items() if name.startswith(family))


def build_tokenizer(template, eos, more=()):
    """Build a byte-level tokenizer in which the template's control tokens, and `more`, are special tokens."""
    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, _MERGES))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    special = sorted({*_CONTROL_TOKEN.findall(template or ""), *more})
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, bos_token=BOS, eos_token=eos, additional_special_tokens=special
    )


def tokenizer(name):
    return build_tokenizer(source(name), stop_tokens(name)[0], stop_tokens(name))


def template(name, **options):
    """Return the template as a run has it, on a model whose generation config names its family's stop tokens."""
    built = tokenizer(name)
    return ChatTemplate(built, options, eos_ids=built.convert_tokens_to_ids(stop_tokens(name)))
