"""The built-in engine on a tiny model."""

import asyncio

import pytest

from tests.support import oracle
from verl_like.models.loading import ModelSource
from verl_like.models.weights.names import weight_views
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.hf import HFEngine


@pytest.fixture
def engine(platform, model_path):
    def build(family="llama", dtype="float32", changes=None, **settings):
        path = model_path(family, **changes or {})
        built = HFEngine(RolloutSpec(ModelSource(path), dtype, **settings), platform)
        asyncio.run(built.load_weights(weight_views(oracle.load(path)).items(), 0))
        return built

    return build
