"""The gated delta net of Qwen3.5 and Qwen3-Next, with tensor parallelism.

Megatron's own needs flash-linear-attention, and cannot hand a prompt's state to several responses.
"""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from verl_like.compat.megatron import read_micro_batch_index
from verl_like.models.recurrent.conv import CausalConv
from verl_like.models.recurrent.linear_attention import GatedDeltaRule
from verl_like.training.megatron.layers.sharded_module import ShardedModule
from verl_like.training.megatron.micro_batches import MicroBatchTable


class GatedDeltaNet(ShardedModule):
    """A short convolution and the gated delta rule over the prefix tree, in the place of a layer's attention.

    The ranks split the key heads. The rows of `in_proj` are grouped by key head: its query and key, and then the value,
    output gate, beta and decay of its value heads. The convolution's channels are the first three, in the same order.
    """

    def __init__(
        self,
        config: Any,
        *,
        hf_mixer: Any,
        micro_batches: MicroBatchTable,
        column_parallel_linear: Any,
        row_parallel_linear: Any,
        **_: Any,
    ) -> None:
        super().__init__(config)
        self._micro_batches = micro_batches
        self._key_dim, self._value_dim = hf_mixer.head_k_dim, hf_mixer.head_v_dim
        self._group_size = hf_mixer.num_v_heads // hf_mixer.num_k_heads
        self._values_width = self._group_size * self._value_dim  # Of the value heads of one key head.
        self._conv_width = 2 * self._key_dim + self._values_width
        self._widths = [self._conv_width, self._values_width, self._group_size, self._group_size]
        self.tp_group = parallel_state.get_tensor_model_parallel_group()
        linear_options = {
            "config": config,
            "init_method": config.init_method,
            "bias": False,
            "skip_bias_add": True,
            "is_expert": False,
            "tp_group": self.tp_group,
        }
        self.in_proj = column_parallel_linear(
            config.hidden_size, hf_mixer.num_k_heads * sum(self._widths), gather_output=False, **linear_options
        )
        self.conv_weight = self.new_sharded_parameter(hf_mixer.conv_dim, hf_mixer.conv_kernel_size)
        self.dt_bias = self.new_sharded_parameter(hf_mixer.num_v_heads)
        self.A_log = self.new_sharded_parameter(hf_mixer.num_v_heads)
        self.norm_weight = nn.Parameter(torch.empty(self._value_dim, dtype=config.params_dtype))
        self.out_proj = row_parallel_linear(
            hf_mixer.value_dim, config.hidden_size, input_is_parallel=True, **linear_options
        )

    def forward(self, hidden: Tensor, attention_mask: Tensor, **_: Any) -> tuple[Tensor, None]:
        """Map `[num_tokens, 1, hidden_size]`, of which sequence parallelism splits dim 0, to the same and no bias."""
        packed = self._micro_batches[read_micro_batch_index(attention_mask)].packed
        projected = self.in_proj(hidden)[0][:, 0].unflatten(1, (-1, sum(self._widths)))
        mixed, gate, beta, decay = (part.flatten(1) for part in projected.split(self._widths, 2))

        mixed = F.silu(packed.recur(CausalConv(self.conv_weight), mixed)).unflatten(1, (-1, self._conv_width))
        query, key, value = mixed.split([self._key_dim, self._key_dim, self._values_width], 2)
        value = value.reshape(len(value), -1, self._value_dim)
        log_decay = -self.A_log.float().exp() * F.softplus(decay.float() + self.dt_bias)
        output = packed.recur(GatedDeltaRule(), value, query, key, log_decay, beta.sigmoid())

        # The heads of every rank share this weight, so its gradient is summed over the ranks.
        norm_weight = tensor_parallel.copy_to_tensor_model_parallel_region(self.norm_weight, self.tp_group)
        output = F.rms_norm(output.float(), [self._value_dim], norm_weight.float(), self.config.layernorm_epsilon)
        return self.out_proj((output.flatten(1) * F.silu(gate.float())).to(projected.dtype)[:, None])
