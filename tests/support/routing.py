"""Routing replay on plain Transformers: reading the experts that a model chooses, and imposing others by formula."""

from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch

from tests.support import oracle, parity
from verl_like.batch.routed_experts import ROUTED_EXPERTS
from verl_like.models.wrapper import find_decoder_layers


def _softmax(logits, ids, config):
    return logits.gather(1, ids).softmax(1)


def _scaled_sigmoid(logits, ids, config):
    scores = logits.sigmoid().gather(1, ids)
    return scores / scores.sum(1, keepdim=True) * config.routed_scaling_factor


# Each family's gate weights at the chosen experts, as its paper gives them.
GATES = {
    **dict.fromkeys(("qwen3_moe", "gpt_oss", "granitemoehybrid", "qwen3_5_moe_text", "qwen3_next"), _softmax),
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm4_moe", "nemotron_h", "lfm2_moe"), _scaled_sigmoid),
    "mixtral": _softmax,
    "deepseek_v2": lambda logits, ids, config: logits.softmax(1).gather(1, ids) * config.routed_scaling_factor,
    "llama4_text": lambda logits, ids, _: logits.sigmoid().gather(1, ids),
}


def list_routers(model):
    """Return (decoder layer index, router) pairs."""
    return [
        (index, block.router if hasattr(block, "router") else block.gate)
        for index, layer in enumerate(find_decoder_layers(model))
        for block in layer.modules()
        if hasattr(block, "experts")
    ]


@torch.no_grad()
def own_experts(model, token_ids):
    """Return the experts that the model chooses, sorted: `[num_tokens, num_decoder_layers, top_k]`."""
    top_k = model.config.num_experts_per_tok
    experts = np.zeros((len(token_ids), len(find_decoder_layers(model)), top_k), np.uint8)

    def record(layer, router, inputs, output):
        ids = output[0].topk(top_k).indices if len(output) == 2 else output[2]  # Llama 4's gives dense gates.
        experts[:, layer] = ids.sort().values

    with ExitStack() as hooks:
        for layer, router in list_routers(model):
            hooks.enter_context(router.register_forward_hook(partial(record, layer)))
        model(torch.tensor([token_ids]))
    return experts


@contextmanager
def imposing(model, experts):
    """Give a sequence these experts. Its last token, which has none and predicts nothing, repeats the one before."""

    def impose(layer, router, inputs, output):
        ids = torch.from_numpy(np.concatenate([experts, experts[-1:]])[:, layer]).long()
        logits = output[1] if len(output) == 2 else output[0]
        weights = GATES[model.config.model_type](logits, ids, model.config)
        return (
            (torch.zeros_like(logits).scatter(1, ids, weights), logits) if len(output) == 2 else (logits, weights, ids)
        )

    with ExitStack() as hooks:
        for layer, router in list_routers(model):
            hooks.enter_context(router.register_forward_hook(partial(impose, layer)))
        yield


def build_batch(model):
    """Return a ragged batch with random experts. A group shares its prompt's, but row 5 differs in the middle of it.

    Row 9 has no record.
    """
    batch, rng = parity.ragged_batch(prompts=3), np.random.default_rng(0)
    num_layers, top_k = len(find_decoder_layers(model)), model.config.num_experts_per_tok
    num_experts = len(list_routers(model)[0][1].weight)

    def draw(num_tokens):
        return np.sort(rng.random((num_tokens, num_layers, num_experts)).argsort()[..., :top_k]).astype(np.uint8)

    prompts = {ids: draw(len(ids)) for ids in batch["prompt_ids"]}
    column = [(prompts[ids], draw(length - 1)) for ids, length in zip(batch["prompt_ids"], batch.lengths, strict=True)]
    changed = column[5][0].copy()
    changed[2] = np.sort((changed[2] + 1) % num_experts)
    column[5], column[9] = (changed, column[5][1]), None
    batch[ROUTED_EXPERTS] = column
    return batch


def hf_gradient(model, batch):
    """Compute the gradient of `parity.grpo_loss`, with each sequence routed by its own record."""
    total = 0
    for index, parts in enumerate(batch[ROUTED_EXPERTS]):
        row = batch.select([index])
        if row.mask.any():
            with imposing(model, np.concatenate(parts)) if parts else ExitStack():
                total = total + parity.hf_loss(model, row, "token-sum")
    return oracle.gradient(model, total / batch.mask.sum())
