"""The attention function that is registered with Transformers. It delegates to each pass's `AttentionMetadata`."""

from typing import Any, Protocol

import transformers
from torch import Tensor, nn

from verl_like.models.config_fields import get_declared
from verl_like.models.vision.embeddings import VisionEmbedder
from verl_like.platforms.attention import AttentionOptions

ATTN_IMPLEMENTATION = "verl_like"


class AttentionMetadata(Protocol):
    """The tokens of one forward pass, packed into a single row, and which of them attend to which."""

    token_ids: Tensor  # [num_tokens]
    positions: Tensor  # [num_tokens]
    may_have_images: bool

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Compute one layer's causal attention.

        The query and the result are `[num_tokens, num_heads, head_dim]`. The key and value are
        `[num_tokens, num_kv_heads, head_dim]`, with fewer heads under GQA. Under MLA the value's head_dim may differ.
        """

    def mrope_positions(self, vision: VisionEmbedder) -> Tensor:
        """Return the M-RoPE positions, `[3, num_tokens]`: each token's time, height and width."""


def compute_hidden_states(model: Any, attn_metadata: AttentionMetadata, vision: VisionEmbedder | None = None) -> Tensor:
    """Run a model without its head, and return the last hidden states, `[num_tokens, hidden_size]`."""
    if vision and attn_metadata.may_have_images:
        inputs = {"inputs_embeds": vision.embed(attn_metadata.token_ids)[None]}
    else:
        inputs = {"input_ids": attn_metadata.token_ids[None]}
    if vision and vision.uses_mrope:
        positions = attn_metadata.mrope_positions(vision)[:, None]
    else:
        positions = attn_metadata.positions[None]
    output = model.base_model(**inputs, position_ids=positions, use_cache=False, attn_metadata=attn_metadata)
    return output.last_hidden_state[0]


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
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Transformers' attention interface: `[1, heads, num_tokens, head_dim]` to `[1, num_tokens, heads, head_dim]`."""
    if attention_mask is not None or kwargs.get("s_aux") is not None:
        raise NotImplementedError("its attention has its own mask or attention sinks")
    window = kwargs["sliding_window"] if "sliding_window" in kwargs else _sliding_window_from_config(module)
    options = AttentionOptions(query.shape[-1] ** -0.5 if scaling is None else scaling, window, softcap)
    output = attn_metadata.attend(query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1), options)
    return output[None], None


def _sliding_window_from_config(module: Any) -> int | None:
    """Return a layer's sliding window. Some models express it only in the attention mask, which is never built."""
    # Kept on the module, since a compiled layer that read its own index could not share its graph with the others.
    if not hasattr(module, "window_from_config"):
        config = getattr(module, "config", None)
        window = get_declared(config, "sliding_window")
        layer_types = window and getattr(config, "layer_types", None)
        is_full = layer_types and layer_types[module.layer_idx] != "sliding_attention"
        module.window_from_config = None if is_full else window
    return module.window_from_config
