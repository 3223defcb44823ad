"""The kinds of attention layer that run on a packed row, and the changes that two of them need for it.

Transformers' sparse attention scores every pair of tokens in the row, and Llama 4's temperature tuning takes a token's
index in the row for its position. Every other kind passes all that matters to the attention function.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from verl_like.compat.transformers_attention import build_indexer_scorer, clone_forward_without_mask, has_known_indexer
from verl_like.models.config_fields import get_declared
from verl_like.platforms.sparse_attention import Indexer

ATTENTION_LAYER_TYPES = frozenset({"full_attention", "sliding_attention", "chunked_attention", "indexed_attention"})


def find_sparse_attention(model: nn.Module) -> list[Any]:
    """Return the attention modules that have an indexer, or that may use an earlier layer's selection."""
    return [module for module in model.modules() if hasattr(module, "indexer")]


def describe_unknown_attention(model: Any) -> str | None:
    """Return a reason against sequence packing that the layer types do not show, if there is one."""
    config = model.config.get_text_config()
    layer_types, sparse = getattr(config, "layer_types", None) or (), find_sparse_attention(model)
    if not all(map(has_known_indexer, sparse)) or ("indexed_attention" in layer_types and not sparse):
        return "its sparse attention has an unknown kind of indexer, or Transformers is older than 5.27"
    if "chunked_attention" in layer_types and not get_declared(config, "attention_chunk_size"):
        return "its chunked attention has no attention_chunk_size"
    return None


def needs_eager_attention(model: Any) -> bool:
    """Return whether the model has a soft cap or sinks, which Transformers' default attention may ignore."""
    has_sinks = any(name.endswith(".sinks") for name, _ in model.named_parameters())
    return has_sinks or bool(getattr(model.config.get_text_config(), "attn_logit_softcapping", None))


def adapt_attention_layers(model: nn.Module) -> Callable[[], None]:
    """Make a model's attention modules fit for packed rows, and only for those. Returns the function that undoes it."""
    undo = ExitStack()

    def patch(module: nn.Module, name: str, value: Any) -> None:
        vars(module)[name] = value
        undo.callback(vars(module).pop, name)

    for attention in find_sparse_attention(model):
        patch(attention, "forward", clone_forward_without_mask(attention))
        if attention.indexer is not None:
            patch(attention.indexer, "forward", _IndexerForward(attention.indexer))
    for module in model.modules():
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            vars(module)["attn_temperature_tuning"] = False
            undo.callback(setattr, module, "attn_temperature_tuning", True)
            patch(module, "tunes_temperature_by_position", True)
    return undo.close


def tune_temperature(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Apply Llama 4's temperature tuning, which sharpens later queries, to `[num_tokens, num_heads, head_dim]`."""
    scales = ((positions.float() + 1) / module.floor_scale).floor().log1p() * module.attn_scale + 1
    return (query * scales[:, None, None]).to(query.dtype)


class _IndexerForward:
    """An indexer's `forward` in which the model's own code scores the keys that the pass's metadata gives it."""

    def __init__(self, indexer: Any) -> None:
        self._score, self._input_names = build_indexer_scorer(indexer)
        self._top_k = self._group_size = 0  # Known after the first call.

    @torch.no_grad()
    def __call__(self, *, attn_metadata: Any, **kwargs: Any) -> Tensor:
        """Return the selected positions, `[1, num_tokens, top_k]`, or an empty tensor if every key is selected."""
        inputs = {name: kwargs[name] for name in self._input_names}

        def compute_keys() -> Tensor:
            found = []

            def keep_and_score_one(keys: Tensor) -> Tensor:
                found.append(keys[0])
                return keys[:, :1]

            self._score(keep_and_score_one, **inputs)
            return found[0]

        def score(tokens: Tensor, keys: Tensor) -> Tensor:
            block_inputs = {name: _take_tokens(each, tokens) for name, each in inputs.items()}
            return self._score(lambda _: keys, **block_inputs).scores

        if not self._top_k:
            _, self._top_k, self._group_size = self._score(lambda keys: keys[:, :1], **inputs)
        selected = attn_metadata.select_keys(Indexer(compute_keys, score, self._top_k, self._group_size))
        # Not None, which a later layer that shares this selection would take for a missing one.
        return attn_metadata.positions.new_empty(1, 1, 0) if selected is None else selected[None]


def _take_tokens(value: Any, tokens: Tensor) -> Any:
    """Index a tensor of `[1, num_tokens, ...]`, or each of a tuple, by `tokens`, `[num_blocks, num_queries]`."""
    return tuple(each[0][tokens] for each in value) if isinstance(value, tuple) else value[0][tokens]
