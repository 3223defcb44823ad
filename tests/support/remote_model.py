"""A model for `trust_remote_code`, with a kind of layer and a cache that no library knows."""

import torch
import transformers
from transformers.modeling_outputs import CausalLMOutputWithPast


class AveragingConfig(transformers.PreTrainedConfig):
    model_type = "averaging"
    vocab_size: int = 32
    hidden_size: int = 16
    num_hidden_layers: int = 1
    cache_is_wrong: bool = False


class AveragingForCausalLM(transformers.PreTrainedModel):
    """Mixes tokens by a moving average. Its cache is a tuple, with two heads folded into the batch axis."""

    config_class = AveragingConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = torch.nn.Embedding(config.vocab_size, config.hidden_size)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def forward(self, input_ids, past_key_values=None, use_cache=False):
        state = past_key_values[0].view(len(input_ids), -1) if past_key_values else 0
        outputs = []
        for embedding in self.embed_tokens(input_ids).unbind(1):
            outputs.append(state := 0.8 * state + embedding)
        cache = ((-state if self.config.cache_is_wrong else state).view(2 * len(input_ids), -1),)
        logits = self.lm_head(torch.stack(outputs, 1).tanh())
        return CausalLMOutputWithPast(logits=logits, past_key_values=cache if use_cache else None)
