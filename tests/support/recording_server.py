"""`verl-like serve`, whose built-in engine saves its parameters as DIRECTORY/VERSION.safetensors after each load."""

import sys
from pathlib import Path

import safetensors.torch

from verl_like.cli.commands import run_serve
from verl_like.rollout.hf import HFEngine

load_weights = HFEngine.load_weights


async def load_and_record(engine, weights, version):
    await load_weights(engine, weights, version)
    parameters = {name: value.clone() for name, value in engine._wrapper.model.named_parameters()}
    safetensors.torch.save_file(parameters, Path(sys.argv[1], f"{version}.safetensors"))


if __name__ == "__main__":
    HFEngine.load_weights = load_and_record
    run_serve(sys.argv[2:])
