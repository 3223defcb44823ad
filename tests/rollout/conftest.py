"""The built-in engine on a tiny model."""

import asyncio
from dataclasses import replace

import pytest

from tests.support import oracle
from verl_like.models.loading import ModelSource
from verl_like.models.weights.names import weight_views
from verl_like.rollout.engine import RolloutSpec
from verl_like.rollout.hf import HFEngine
from verl_like.rollout.hf.scheduler import Scheduler


@pytest.fixture
def engine(platform, model_path):
    def build(family="llama", dtype="float32", changes=None, limits=None, **settings):
        """`limits` changes fields of the scheduler's config, such as `max_blocks`."""
        path = model_path(family, **changes or {})
        built = HFEngine(RolloutSpec(ModelSource(path), dtype, **settings), platform)
        built._scheduler = Scheduler(replace(built._scheduler._config, **limits or {}))
        asyncio.run(built.load_weights(weight_views(oracle.load(path)).items(), 0))
        return built

    return build
