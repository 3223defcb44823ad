"""Adapters as PEFT itself saves and loads them."""

import json
from pathlib import Path

import pytest
import torch

from tests.support import oracle


def save_adapter(base, directory, safe_serialization=True, **fields):
    """Save a LoRA adapter for `base` that is far from a no-op. `fields` are LoraConfig's."""
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    defaults = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj", "down_proj"], "task_type": "CAUSAL_LM"}
    model = peft.get_peft_model(oracle.load(base), peft.LoraConfig(**defaults | fields))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(directory, safe_serialization=safe_serialization)
    return directory


def load_adapted(base, directory):
    return (
        pytest.importorskip("peft").PeftModel.from_pretrained(oracle.load(base), directory, torch_device="cpu").eval()
    )


def update_json(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))
