"""The one attention function that Transformers' models call. The `layout` of a forward pass does the work."""

from typing import Any, Protocol

import transformers
from torch import Tensor, nn

from verl_like.models.vision.embeddings import Vision
from verl_like.platforms.attention import AttentionOptions

IMPLEMENTATION = "verl_like"


class Layout(Protocol):
    """One row of tokens, and who attends to whom."""

    token_ids: Tensor
    positions: Tensor
    may_have_images: bool

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """All of [tokens, heads, size]."""

    def grid_positions(self, vision: Vision) -> Tensor:
        """[3, tokens], for a model that places an image's tokens by their rows and columns."""


def hidden_states(model: Any, layout: Layout, vision: Vision | None = None) -> Tensor:
    """The last layer's output, [tokens, size]."""
    inputs = (
        {"inputs_embeds": vision.embeddings(layout.token_ids)[None]}
        if vision and layout.may_have_images
        else {"input_ids": layout.token_ids[None]}
    )
    positions = (
        layout.grid_positions(vision)[:, None] if vision and vision.has_grid_positions else layout.positions[None]
    )
    return model.base_model(**inputs, position_ids=positions, use_cache=False, layout=layout).last_hidden_state[0]


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout,
    scaling: float | None = None,
    softcap: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None or kwargs.get("s_aux") is not None:
        raise NotImplementedError("its attention has a mask or sinks of its own")
    window = kwargs["sliding_window"] if "sliding_window" in kwargs else _configured_window(module)
    options = AttentionOptions(query.shape[-1] ** -0.5 if scaling is None else scaling, window, softcap)
    return layout.attend(query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1), options)[
        None
    ], None


def _configured_window(module: Any) -> int | None:
    """Some models leave the window to the mask, which we never build."""
    config = getattr(module, "config", None)
    window = getattr(config, "sliding_window", None)
    layer_types = window and getattr(config, "layer_types", None)
    return None if layer_types and layer_types[module.layer_idx] != "sliding_attention" else window


def register_attention() -> None:
    """Not on import: this loads all of Transformers' modelling code, which the controller has no use for."""
    transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
