"""Tiny random models over a vocabulary of letters."""

import copy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from tests.support.tiny_families import CURRENT

LETTERS = "abcdefghijklmnopqrstuvwxyz "
SPECIAL = ["<unk>", "<s>", "</s>", "<user>", "<bot>"]
BOS, EOS = 1, 2
VOCABULARY = len(SPECIAL) + len(LETTERS)
TEMPLATE = (
    "<s>{% for m in messages %}<user>{{ m['content'] }}{% if m['name'] is defined %} by {{ m['name'] }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)

_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "initializer_range": 0.2}
_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_WINDOW = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_ROPE_SCALING = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 32}
_LLAMA3_ROPE = {**_ROPE_SCALING, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = {**_ROPE_SCALING, "rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7}
FAMILIES = {
    "llama": {**_HEADS, "tie_word_embeddings": True, "attention_dropout": 0.5},
    "qwen3": {**_HEADS, "head_dim": 16, "tie_word_embeddings": False, "vocab_size": 300},
    "gemma2": {
        **_HEADS,
        "head_dim": 8,
        "query_pre_attn_scalar": 4,
        "sliding_window": 4,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "llama3": {**_HEADS, "tie_word_embeddings": False, "vocab_size": 200, "rope_parameters": _LLAMA3_ROPE},
    "qwen2": {**_HEADS, "tie_word_embeddings": True, "vocab_size": 150},
    "qwen3_moe": {**_HEADS, **_EXPERTS, "head_dim": 16, "num_experts": 4, "norm_topk_prob": True},
    "gemma3_text": {**_HEADS, **_WINDOW, "head_dim": 8, "query_pre_attn_scalar": 4},
    "deepseek_v3": {
        **_EXPERTS,
        **{"num_attention_heads": 4, "num_key_value_heads": 4, "first_k_dense_replace": 1},
        **{"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "rope_parameters": _YARN},
        **{"q_lora_rank": 12, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8},
    },
    "afmoe": {**_HEADS, **_EXPERTS, **_WINDOW, "head_dim": 8, "num_experts": 4, "mup_enabled": True},
    "granite": {**_HEADS, "logits_scaling": 3.0},
    "gpt2": {"num_attention_heads": 4, "max_position_embeddings": 128},
    "mamba": {"state_size": 4},
}
ALL_FAMILIES = FAMILIES | CURRENT  # The contract suites run each of `FAMILIES`, and the sweep runs them all.


def tokenizer(template=TEMPLATE, letters=LETTERS):
    """Build a character-level tokenizer with this chat template."""
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate([*SPECIAL, *letters])}, "<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, additional_special_tokens=SPECIAL[3:], **names
    )


def save_model(path, family, seed=0, template=TEMPLATE, words=(), **changes):
    """Save a model and its tokenizer. Each of `words` is one more token, sampled as often as any letter."""
    ids = {"vocab_size": VOCABULARY + len(words), "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": EOS}
    changes = {name: list(value) if isinstance(value, tuple) else value for name, value in changes.items()}
    config = transformers.AutoConfig.for_model(
        family.replace("llama3", "llama"), **copy.deepcopy(_SHAPE | ids | ALL_FAMILIES[family] | changes)
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # The pad row starts at zero, which would hide a mishandled EOS.
        model.get_input_embeddings().weight[EOS].normal_(std=config.initializer_range)
        for value in model.state_dict().values():  # Norms of 1 and biases of 0 could be swapped unnoticed.
            if value.ndim == 1 and family != "mamba":
                value.add_(torch.randn_like(value), alpha=0.1)
    model.save_pretrained(path)
    (saved := tokenizer(template)).add_tokens(list(words))
    saved.save_pretrained(path)
    return str(path)


def chat_template(said="{{ m['content'] }}</s>"):
    """Return a chat template in which the assistant's turns open as its generation prompt does."""
    return (
        "<s>{% for m in messages %}{% if m['role'] == 'assistant' %}<bot>" + said + "{% else %}<user>{{ m['content'] }}"
        "{% endif %}{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
    )
