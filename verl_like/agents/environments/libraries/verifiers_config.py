"""The config of a verifiers environment, with defaults that reach no outside service and run no code of the model's.

verifiers' own defaults give the model a shell in a hosted sandbox, and send judges to a hosted model.
"""

import inspect
import os
import sys
from collections.abc import Iterator
from typing import Any

import pydantic
import verifiers.v1 as vf
from verifiers.v1.runtimes import runtime_is_local
from verifiers.v1.utils.compile import resolve_runtime_config, validate_pairing

from verl_like.agents.environments.libraries import verifiers_harness
from verl_like.errors import ConfigError

_HARNESS_ID = "verl_like_chat"
_NO_ENDPOINT = "unset://base_url"  # No client can send to this.


def resolve_config(taskset_id: str, taskset: dict[str, Any], env: dict[str, Any]) -> tuple[vf.EnvConfig, str]:
    """Build the config from the user's settings of the taskset and of the env. Returns it, and the policy's role."""
    os.environ.setdefault("PRIME_INFERENCE_URL", _NO_ENDPOINT)  # It also holds for a judge that a reward builds.
    sys.modules[_HARNESS_ID] = verifiers_harness  # verifiers imports a harness by its id.
    if "taskset" in env:
        raise ConfigError("env.taskset is not read. Give the taskset's settings in config.")
    config = vf.resolve_env_config({**env, "taskset": {**taskset, "id": taskset_id}})
    for key in _find_clients_without_endpoint(config, "env"):
        key = key.replace("env.taskset", "config", 1)
        raise ConfigError(f"{key} would call Prime Intellect's hosted models. Set its base_url and api_key_var.")

    agents = {role: agent for role, agent in config if isinstance(agent, vf.AgentConfig)}
    policy_roles = [role for role, agent in agents.items() if agent.client is None]
    if len(policy_roles) != 1:
        raise ConfigError(
            f"the policy plays the one role that has no client of its own, and {len(policy_roles)} of its roles "
            f"({', '.join(agents)}) have none. Set env.ROLE.client.base_url and env.ROLE.model for all roles but one."
        )
    [policy_role] = policy_roles
    agents[policy_role] = agents[policy_role].model_copy(update={"model": None})  # The relay routes by its name.
    agents = {role: _place_agent(agent, role, taskset_id, env) for role, agent in agents.items()}
    return config.model_copy(update=agents), policy_role


def check_task(environment: vf.Env, task: vf.Task, role: str, env: dict[str, Any]) -> None:
    """Raise now what every episode of a task would raise, and refuse rewards that expect a sandbox and have none."""
    agent, taskset = getattr(environment.config, role), environment.taskset
    tools = [*task.toolsets(task.config), *taskset.toolsets(taskset.config)]
    harness = vf.load_harness(environment.config.agent_harnesses()[role])
    try:
        validate_pairing(harness, type(task), resolve_runtime_config(agent.runtime, task), tools=tools)
    except ValueError as error:
        raise ConfigError(f"{error}\nThe key here is env.{role}.runtime.type.") from None
    if isinstance(agent.runtime, vf.SubprocessConfig) and not _chooses_runtime(env, role):
        for hook in (*task.hooks("reward"), *task.hooks("metric")):
            if "runtime" in inspect.signature(hook).parameters:
                raise _refuse_bare_runtime(f"its function {hook.__name__} may run the model's code", role)


def _place_agent(agent: vf.AgentConfig, role: str, taskset_id: str, env: dict[str, Any]) -> vf.AgentConfig:
    """Run an agent on this machine unless it is given a runtime, and there with no shell unless it is given one."""
    if not _chooses_runtime(env, role):
        if "runtime" not in agent.model_fields_set:
            agent = agent.model_copy(update={"runtime": vf.SubprocessConfig()})
        elif not runtime_is_local(agent.runtime):
            raise ConfigError(
                f"its role {role} would run on the hosted service {agent.runtime.type}. Set env.{role}.runtime.type to "
                "that, or to docker."
            )
    if not isinstance(agent.runtime, vf.SubprocessConfig):
        return agent
    harness = agent.harness or vf.default_agent_harness(taskset_id)
    if harness.id == "null" or (harness.id == "bash" and agent.harness is None):
        chat = vf.HarnessConfig(id=_HARNESS_ID, tool_timeout=harness.tool_timeout)
        return agent.model_copy(update={"harness": chat})
    if vf.load_harness(harness).EXECUTES_CODE and not _chooses_runtime(env, role):
        raise _refuse_bare_runtime(f"its harness {harness.id} runs the model's commands", role)
    return agent


def _chooses_runtime(env: dict[str, Any], role: str) -> bool:
    return "runtime" in (env.get(role) or {})


def _refuse_bare_runtime(cause: str, role: str) -> ConfigError:
    return ConfigError(
        f"{cause}. Set env.{role}.runtime.type to a sandbox, such as docker, or to subprocess to allow that on this "
        "machine, with no sandbox."
    )


def _find_clients_without_endpoint(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, vf.BaseClientConfig) and value.base_url == _NO_ENDPOINT:
        yield key
    elif isinstance(value, pydantic.BaseModel | list):
        for name, child in enumerate(value) if isinstance(value, list) else value:
            yield from _find_clients_without_endpoint(child, f"{key}.{name}")
