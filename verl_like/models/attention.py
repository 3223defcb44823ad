"""The attention function that is registered with Transformers. It delegates to each pass's `AttentionMetadata`."""

from typing import Any, Protocol

import transformers
from torch import Tensor, nn

from verl_like.models.attention_layers import tune_temperature
from verl_like.models.config_fields import get_declared
from verl_like.models.recurrent.context import RecurrentContext
from verl_like.models.recurrent.recurrence import RecurrentMetadata
from verl_like.models.score_head import get_backbone
from verl_like.models.vision.embeddings import VisionEmbedder
from verl_like.platforms.attention import AttentionOptions
from verl_like.platforms.sparse_attention import Indexer

ATTN_IMPLEMENTATION = "verl_like"
# Tensors and numbers that reach an attention function, and that do not change its result in eval mode.
_IGNORED_ARGUMENTS = ("dropout", "position_ids", "cache_position", "logits_to_keep")


class AttentionMetadata(RecurrentMetadata, Protocol):
    """The tokens of one forward pass, packed into a single row, and which of them attend to which."""

    token_ids: Tensor  # [num_tokens]
    positions: Tensor  # [num_tokens]
    may_have_images: bool

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Compute one layer's causal attention.

        The query and the result are `[num_tokens, num_heads, head_dim]`. The key and value are
        `[num_tokens, num_kv_heads, head_dim]`, with fewer heads under GQA. Under MLA the value's head_dim may differ.
        """

    def select_keys(self, indexer: Indexer) -> Tensor | None:
        """Return `AttentionOptions.selected_keys` by one layer's indexer, or None if no token has more than top-k."""

    def mrope_positions(self, vision: VisionEmbedder) -> Tensor:
        """Return the M-RoPE positions, `[3, num_tokens]`: each token's time, height and width."""


def compute_hidden_states(model: Any, attn_metadata: AttentionMetadata, vision: VisionEmbedder | None = None) -> Tensor:
    """Run a model without its head, and return the last hidden states, `[num_tokens, hidden_size]`."""
    if vision and attn_metadata.may_have_images:
        backbone, inputs = vision.language_model, vision.build_inputs(attn_metadata.token_ids)
    else:
        backbone, inputs = get_backbone(model), {"input_ids": attn_metadata.token_ids[None]}
    if vision and vision.uses_mrope:
        positions = attn_metadata.mrope_positions(vision)[:, None]
    else:
        positions = attn_metadata.positions[None]
    with RecurrentContext(attn_metadata):
        output = backbone(**inputs, position_ids=positions, use_cache=False, attn_metadata=attn_metadata)
    # A model with a float32 residual stream, such as Mamba, leaves the cast to its head.
    return output.last_hidden_state[0].to(model.get_input_embeddings().weight.dtype)


def register_attention() -> None:
    """Register the attention function with Transformers, as `ATTN_IMPLEMENTATION`.

    This is not done on import, because it loads all of Transformers' modelling code, which the controller never uses.
    """
    transformers.AttentionInterface.register(ATTN_IMPLEMENTATION, _attention_forward)


def _attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attn_metadata: AttentionMetadata,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Transformers' attention interface: `[1, heads, num_tokens, head_dim]` to `[1, num_tokens, heads, head_dim]`."""
    if attention_mask is not None:
        raise NotImplementedError("its attention has its own mask")
    if "sliding_window" in kwargs:
        window = kwargs.pop("sliding_window")
    else:
        window = _read_mask_size(module, "sliding_window", "sliding_attention")
    chunk_size = _read_mask_size(module, "attention_chunk_size", "chunked_attention")
    for name, argument in kwargs.items():  # One may matter only in sequences that are longer than any probe.
        if isinstance(argument, (Tensor, int, float)) and type(argument) is not bool and name not in _IGNORED_ARGUMENTS:
            raise NotImplementedError(f"its attention takes {name}")
    if indices is not None and (window or chunk_size):
        raise NotImplementedError("its attention is both sparse and local")
    options = AttentionOptions(
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        window=window,
        softcap=softcap,
        chunk_size=chunk_size,
        sinks=s_aux,
        selected_keys=indices[0] if indices is not None and indices.numel() else None,
    )
    query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
    if getattr(module, "tunes_temperature_by_position", False):
        query = tune_temperature(module, query, attn_metadata.positions)
    return attn_metadata.attend(query, key, value, options)[None], None


def _read_mask_size(module: Any, field: str, layer_type: str) -> int | None:
    """Return a layer's sliding window or chunk size, which some models put only in the mask that is never built."""
    # Kept on the module, since a compiled layer that read its own index could not share its graph with the others.
    if not hasattr(module, name := f"{field}_from_config"):
        config = getattr(module, "config", None)
        size = get_declared(config, field)
        layer_types = size and getattr(config, "layer_types", None)
        is_other_type = layer_types and layer_types[module.layer_idx] != layer_type
        setattr(module, name, None if is_other_type else size)
    return getattr(module, name)
