"""The keys of rollouts: the inference engine, sampling parameters, placement and weight sync."""

from dataclasses import dataclass
from typing import Any

from verl_like.config.keys import AUTO, MAX_SAMPLES, MAX_TOKENS, key, section
from verl_like.config.sections.agents import AgentConfig, MultiTurnConfig
from verl_like.config.sections.inference import RemoteConfig, SpeculationConfig


@dataclass
class ValidationSamplingConfig:
    """The `rollout.val_kwargs` section: sampling parameters for validation."""

    n: int = key(1, "The number of responses to each validation prompt.", at_least=1, at_most=MAX_SAMPLES)
    do_sample: bool | None = key(
        None, "Sample in validation, or if false decode greedily; null samples if another val_kwargs key asks for it."
    )
    temperature: float | None = key(
        None, "The sampling temperature in validation, with do_sample; null is rollout.temperature.", at_least=0
    )
    top_p: float = key(1.0, "The top-p (nucleus) threshold in validation, with do_sample.", above=0, at_most=1)
    top_k: int = key(-1, "The top-k limit in validation, with do_sample; -1 or 0 is no limit.", at_least=-1)
    min_p: float = key(0.0, "The min-p threshold in validation, with do_sample; 0 is no limit.", at_least=0, at_most=1)
    json_schema: Any = key(
        None, "A JSON schema that each validation response must fit: a file's path, JSON text or a mapping."
    )
    regex: str | None = key(None, "A regular expression that the whole of each validation response must match.")
    choice: list[str] | None = key(None, "The texts of which each validation response must be exactly one.")


@dataclass
class EngineOptions:
    """The `rollout.engine_kwargs` section: options that go straight to an inference engine."""

    vllm: dict[str, Any] = key({}, "Keyword arguments for vLLM's AsyncEngineArgs.")
    sglang: dict[str, Any] = key({}, "Keyword arguments for SGLang's ServerArgs.")


@dataclass
class RolloutConfig:
    """The `rollout` section: the inference engine, sampling parameters, placement and weight sync."""

    name: str = key(
        AUTO, "The inference engine that generates rollouts.", choices=(AUTO, "hf", "vllm", "sglang", "remote")
    )
    python: str | None = key(None, "The Python interpreter of the engine's own environment; null is the trainer's.")
    n: int = key(1, "The number of responses sampled for each prompt: the group size.", at_least=1, at_most=MAX_SAMPLES)
    temperature: float = key(1.0, "The sampling temperature in training, or the first value of its schedule.", above=0)
    temperature_schedule: str = key(
        AUTO,
        "The schedule of the sampling temperature; auto is linear if final_temperature is set.",
        choices=(AUTO, "constant", "linear", "cosine"),
    )
    final_temperature: float | None = key(None, "The temperature that the schedule reaches at the last step.", above=0)
    top_p: float = key(
        1.0,
        "Top-p (nucleus) sampling: sample from the likeliest tokens that hold this much probability.",
        above=0,
        at_most=1,
    )
    top_k: int = key(
        -1, "Top-k sampling: sample from this many of the likeliest tokens; -1 or 0 is no limit.", at_least=-1
    )
    min_p: float = key(
        0.0,
        "Min-p sampling: leave out tokens less than this fraction as likely as the likeliest; 0 is no limit.",
        at_least=0,
        at_most=1,
    )
    stop: Any = key([], "One stop string or a list. A response, or a turn, ends with the token that completes one.")
    stop_token_ids: list[int] = key([], "Token ids that end a response, in addition to the model's EOS tokens.")
    ignore_eos: bool = key(False, "Keep generating past the model's EOS tokens.")
    max_model_len: int | None = key(
        None,
        "The maximum number of tokens in a prompt plus its response; null adds no limit to those of data.",
        at_least=3,
        at_most=MAX_TOKENS,
    )
    max_num_seqs: int = key(
        256, "The maximum number of sequences that one replica decodes at once.", at_least=1, at_most=MAX_SAMPLES
    )
    gpu_memory_utilization: float | int | str = key(
        AUTO,
        "The engine's fraction of device memory; auto is 0.5 if colocated, and 0.8 if disaggregated.",
        choices=(AUTO,),
        above=0,
        at_most=1,
    )
    quantization: str | None = key(
        None,
        "Generate with linear weights in this format. It turns on truncated importance sampling by default.",
        choices=("fp8",),
    )
    per_request_seed: bool = key(
        True, "Seed each request. False lets SGLang use its faster sampler, which is not reproducible."
    )
    tensor_model_parallel_size: int = key(1, "The tensor-parallel (TP) size of one vLLM or SGLang replica.", at_least=1)
    n_gpus_per_node: int = key(
        0, "Devices on each node of a disaggregated rollout pool; 0 colocates the engine with the actor.", at_least=0
    )
    nnodes: int = key(1, "The number of nodes in the disaggregated rollout pool.", at_least=1)
    free_cache_engine: bool = key(
        True, "Put a colocated engine to sleep, freeing its device memory, while other roles work."
    )
    weight_transport: str = key(
        "broadcast", "How weight sync reaches a disaggregated rollout pool.", choices=("broadcast", "files")
    )
    update_weights_bucket_megabytes: float = key(
        256.0, "The size of the buckets in which weight sync sends tensors.", above=0
    )
    merge_lora: bool = key(
        False, "Merge LoRA into the base weights for weight sync, even if the engine could load the adapter."
    )
    probe_tolerance: float | str = key(
        AUTO,
        "The largest mean absolute gap between the engine's and the trainer's log-probs on a probe text.",
        choices=(AUTO,),
        above=0,
    )
    max_staleness: int = key(
        0,
        "Asynchronous off-policy RL: how many updates a rollout's weights may lag training by; 0 is synchronous.",
        at_least=0,
    )
    correct_staleness: bool = key(
        True, "Apply truncated importance sampling (TIS) to the loss of stale, off-policy tokens."
    )
    enable_rollout_routing_replay: bool = key(
        False,
        "Have the engine return each token's MoE experts. The actor replays them, unless its router_replay is off.",
    )
    speculation: SpeculationConfig = section(SpeculationConfig)
    remote: RemoteConfig = section(RemoteConfig)
    multi_turn: MultiTurnConfig = section(MultiTurnConfig)
    agent: AgentConfig = section(AgentConfig)
    engine_kwargs: EngineOptions = section(EngineOptions)
    val_kwargs: ValidationSamplingConfig = section(ValidationSamplingConfig)
