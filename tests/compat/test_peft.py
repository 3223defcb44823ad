"""The private parts of PEFT that verl_like uses are still there."""

import pytest
import torch

from verl_like.compat.peft import bypass_lora_layers

peft = pytest.importorskip("peft")


def test_a_bypassed_lora_layer_computes_its_base_layer_and_stays_trainable():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    inputs = torch.ones(1, 4)
    base_output = model(inputs)
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False), model)
    with bypass_lora_layers([model[0]]):
        assert torch.equal(model(inputs), base_output)
        assert model[0].lora_A["default"].weight.requires_grad
    assert not torch.equal(model(inputs), base_output)
