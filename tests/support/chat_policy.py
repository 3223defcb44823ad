"""A tiny random model that can read any text, and whose turns are made of tool calls and words of a test's choice."""

import torch

from tests.support import engines, oracle, tiny
from tests.support.scripted import byte_tokenizer

TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | map(attribute='function.name') | join(' ') }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_chat_policy(path, frequencies, unsampled_words=()):
    """Save a model that samples only the tokens of `frequencies`, about that often. `<|im_end|>` ends a turn.

    Each of `unsampled_words` is one more token.
    """
    tokenizer = byte_tokenizer(TEMPLATE)
    tokenizer.add_tokens([word for word in (*frequencies, *unsampled_words) if word not in tokenizer.vocab])
    eos = tokenizer.eos_token_id
    shape = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192, "eos_token_id": eos, "pad_token_id": eos}
    model = oracle.load(tiny.save_model(path / "random", "qwen3", **shape | engines.WIDE))
    bias = torch.full([len(tokenizer)], -30.0)
    bias[tokenizer.convert_tokens_to_ids(list(frequencies))] = torch.tensor(list(frequencies.values())).log()
    with torch.no_grad():  # The head has no bias, so one large feature that all tokens have stands in for it.
        model.model.embed_tokens.weight[:, 0] = 3
        mean_hidden = model.model(torch.arange(256)[None]).last_hidden_state[0].mean(0)
        model.lm_head.weight[:, 0] += (bias - model.lm_head(mean_hidden)) / mean_hidden[0]
    model.save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)
