"""The private parts of Megatron-Core that its backend uses, on a tiny DeepSeek-V3 built by the installed version."""

import importlib

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.support import parity
from verl_like.config.sections.training import OptimConfig
from verl_like.models.loading import ModelSource
from verl_like.parallel.dims import ParallelDims
from verl_like.training.dcp_reader import DcpReader
from verl_like.training.engine import TrainEngineSpec

parallel_state = pytest.importorskip("megatron.core.parallel_state")
pytestmark = pytest.mark.filterwarnings("ignore:full scope is deprecated")  # Megatron's, about its own default.


@pytest.fixture
def compat(platform):
    platform.load_build("megatron")
    return importlib.import_module("verl_like.compat.megatron")


@pytest.fixture
def engine(compat, local_pool, platform, model_path):
    """A Megatron engine in bfloat16, with its process groups active."""
    from verl_like.training.megatron.engine import MegatronEngine

    source = ModelSource(model_path("deepseek_v3"))
    spec = TrainEngineSpec(source, optim=OptimConfig(), dtype="bfloat16", parallel=ParallelDims(backend="megatron"))
    engine = MegatronEngine(spec, platform)
    with engine._megatron_context():
        yield engine
    engine.close()


def test_process_groups_are_swapped_out_and_back(compat, engine):
    group, snapshot = parallel_state.get_tensor_model_parallel_group(), compat.snapshot_parallel_state()
    compat.clear_parallel_state()
    assert not parallel_state.model_parallel_is_initialized()
    compat.restore_parallel_state(snapshot)
    assert parallel_state.get_tensor_model_parallel_group() is group
    compat.release_process_groups()
    assert not parallel_state.model_parallel_is_initialized() and not parallel_state._global_process_group_list


def test_the_micro_batch_index_reaches_attention_and_the_router(compat, engine):
    layer, in_attention, in_router = engine._stages[0].decoder.layers[-1], [], []
    layer.self_attention.core_attention.register_forward_pre_hook(
        lambda _, args: in_attention.append(compat.read_micro_batch_index(args[3]))
    )
    compat.replace_router_z_loss(layer, lambda logits, index: in_router.append(index) or logits)
    batch = parity.ragged_batch()
    engine.forward([batch.select([0]), batch.select([3])])
    assert in_attention == in_router == [0, 1]


def test_mla_rotates_nothing_itself(engine):
    rotary_embedding = engine._stages[0].decoder.layers[0].self_attention.rotary_pos_emb
    angles = rotary_embedding(5)
    assert len(angles) == 5 and not angles.any()


def test_marked_expert_parameters_have_their_own_gradient_buffer(engine):
    [stage] = engine._optimizer.ddp.modules
    experts = {parameter for name, parameter in stage.named_parameters() if ".experts." in name}
    assert {parameter for buffer in stage.expert_parallel_buffers for parameter in buffer.params} == experts != set()


def test_the_optimizers_shards_hold_every_master_weight(compat, engine):
    optimizers = engine._optimizer._optimizers
    shards = [shard for optimizer in optimizers for shard in compat.iter_optimizer_shards(optimizer)]
    assert {shard.parameter for shard in shards} == set(engine._stages[0].parameters())
    for shard in shards:
        assert shard.start == 0 and torch.equal(shard.tensors["param"], shard.parameter.float().flatten())
        assert shard.tensors["exp_avg"].shape == shard.tensors["exp_avg_sq"].shape == shard.tensors["param"].shape
    masters = {master.data_ptr() for optimizer in optimizers for master in compat.get_master_weight_copies(optimizer)}
    assert masters == {shard.tensors["param"].data_ptr() for shard in shards}


def test_sharded_tensors_are_converted_for_dcp_under_their_checkpoint_keys(compat, engine, tmp_path):
    from megatron.core.dist_checkpointing import ShardedTensor

    weight = torch.arange(6.0).view(3, 2)
    state, planner = compat.convert_for_dcp(
        compat.group_by_checkpoint_key({"name": ShardedTensor.from_rank_offsets("key", weight)})
    )
    dcp.save(state, checkpoint_id=tmp_path, planner=planner)
    assert torch.equal(DcpReader(tmp_path).read("key"), weight)
