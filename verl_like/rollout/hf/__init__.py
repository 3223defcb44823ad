"""The built-in rollout engine, `hf`: continuous batching and a paged KV cache over Transformers' model classes.

`engine` runs the step loop. In each step the `scheduler` picks the tokens to decode and to prefill, with blocks from
the `block_manager`. The `model_runner` computes their logits, and the `sampler` draws the next tokens.
`recurrent` adds the states of hybrid models, and `unpacked` is the runner for a model that cannot be packed.
"""

from verl_like.rollout.hf.engine import HFEngine

__all__ = ["HFEngine"]
