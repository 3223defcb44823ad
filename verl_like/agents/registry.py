"""The registry of a run's agent loops, and the choice of one for each row."""

import importlib.util
import logging
import re
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_like.agents.conversation import Conversation
from verl_like.agents.environments.libraries.spec import TASK_KEY, LibraryEnvironment, names_library
from verl_like.agents.environments.pool import EnvironmentPool
from verl_like.agents.environments.spec import EnvironmentSpec, InteractionFile
from verl_like.agents.loops import run_multi_turn, run_single_turn
from verl_like.agents.programs.spec import ProgramSpec
from verl_like.agents.tools.loading import load_tools
from verl_like.agents.tools.toolbox import Toolbox
from verl_like.chat.messages import ToolSchemas
from verl_like.chat.replies import get_reply_encoder
from verl_like.chat.template import ChatTemplate
from verl_like.chat.tool_calls import get_turn_parser
from verl_like.config.files.documents import read_document, validate_document
from verl_like.config.keys import AUTO
from verl_like.config.sections.agents import SINGLE_TURN, TOOL_AGENT
from verl_like.config.sections.rollout import RolloutConfig
from verl_like.data.rows import Records, Row
from verl_like.errors import ConfigError, did_you_mean
from verl_like.tracking.recoveries import Recoveries

if TYPE_CHECKING:
    from verl_like.agents.gateway.runner import GatewayRunner
    from verl_like.agents.gateway.server import Gateway

logger = logging.getLogger(__name__)

AgentLoop = Callable[[Conversation], Awaitable[None]]

_KEY = "rollout.agent"


class AgentRegistry:
    """The run's agents by name: the built-in loops, and the user's environments, interactions, graphs and programs.

    It is built with the run's inputs. Call `start` before the first episode, and `close` after the last.
    """

    def __init__(self, config: RolloutConfig) -> None:
        self.toolbox = Toolbox(load_tools(config.multi_turn))
        self._tool_format = config.multi_turn.format
        self.environments = {
            name: _read_environment(entry, f"{_KEY}.environments.{name}", config.multi_turn.tool_timeout)
            for name, entry in config.agent.environments.items()
        }
        self._interactions = dict(_load_interactions(config.multi_turn.interaction_config_path))
        self._agents: dict[str, AgentLoop] = {
            SINGLE_TURN: run_single_turn,
            TOOL_AGENT: partial(run_multi_turn, toolbox=self.toolbox),
        }
        custom_names = [*self.environments, *self._interactions, *config.agent.graphs, *config.agent.programs]
        for name in custom_names:
            if not re.fullmatch(r"[\w-]+", name) or name in self._agents or custom_names.count(name) > 1:
                raise ConfigError(f"{_KEY}: the name {name} is taken, or has other than letters, digits, _ and -.")
        self.environments |= self._interactions
        self._classes = {name: each for name, each in self.environments.items() if isinstance(each, EnvironmentSpec)}
        self._libraries = {
            name: each for name, each in self.environments.items() if isinstance(each, LibraryEnvironment)
        }
        for name, spec in self._classes.items():
            spec.load(f"{_KEY}.environments.{name}")
        self.graphs = {
            name: _load_graph(str(path), f"{_KEY}.graphs.{name}") for name, path in config.agent.graphs.items()
        }
        self._agents |= self.graphs
        self.programs = {
            name: ProgramSpec.from_entry(entry, f"{_KEY}.programs.{name}")
            for name, entry in config.agent.programs.items()
        }
        self._gateway_config = config.agent.gateway
        self._gateway: Gateway | None = None
        self._runners: dict[str, GatewayRunner] = {}
        self._pools: dict[str, EnvironmentPool] = {}
        self.used: set[str] = set()  # The agents of the rows that `check` has seen.

        self._default = config.agent.default_agent_loop
        if self._default == AUTO:
            self._default = self._choose_default(custom_names, bool(config.multi_turn.enable))
        if problem := self._find_problem(self._default):
            raise ConfigError(f"{_KEY}.default_agent_loop={self._default}: {problem}")

    def _choose_default(self, custom_names: list[str], is_multi_turn: bool) -> str:
        """Choose the agent of rows that name none: the only custom one that lacks rows of its own, or a built-in."""
        candidates = [name for name in custom_names if name not in self._interactions and not self._has_own_tasks(name)]
        if len(candidates) == 1:
            return candidates[0]
        return TOOL_AGENT if is_multi_turn and (self.toolbox.tools or self._interactions) else SINGLE_TURN

    def _has_own_tasks(self, name: str) -> bool:
        return name in self._libraries or (name in self._classes and hasattr(self._classes[name].load(name), "tasks"))

    def tasks(self, split: str) -> list[Records]:
        """Return the records of each environment that supplies its own tasks."""
        return [spec.load_tasks(name, split) for name, spec in self.environments.items() if self._has_own_tasks(name)]

    def get_agent_name(self, row: Row) -> str:
        """Return the name of the agent that runs a row's episodes."""
        name = row.agent or self._default
        if name == TOOL_AGENT and self._interactions:
            requested = (row.extra_info.get("interaction_kwargs") or {}).get("name")
            return requested or (next(iter(self._interactions)) if len(self._interactions) == 1 else name)
        return name

    @property
    def writes_own_prompts(self) -> bool:
        """Whether an agent may send the policy other prompts than its rows'."""
        return bool(self.graphs or self.programs or self._libraries)

    def can_score(self, row: Row) -> bool:
        """Whether a row's agent may give the reward itself, so that the run needs none for it."""
        name = self.get_agent_name(row)
        return name in self.environments or name in self.programs

    def check(self, row: Row) -> str:
        """Return the name of a row's agent, and note it as used. Raises ValueError if that agent cannot run."""
        if (row.agent or self._default) != SINGLE_TURN:
            self.toolbox.check(row)
            if not isinstance(row.extra_info.get("interaction_kwargs") or {}, dict):
                raise ValueError("extra_info.interaction_kwargs must be an object.")
        if (name := self.get_agent_name(row)) not in self.used:
            if problem := self._find_problem(name):
                raise ValueError(f"its agent is {name}: {problem}")
            self.used.add(name)
        if name in self._libraries and not isinstance(row.extra_info.get(TASK_KEY), dict):
            raise ValueError(f"its agent is {name}, which runs only the tasks of its library. Name another agent.")
        return name

    def _find_problem(self, name: str) -> str | None:
        known = [*self._agents, *self.environments, *self.programs]
        if name not in known:
            return f"there is no such agent, only {', '.join(known)}.{did_you_mean(name, known)}"
        if name == TOOL_AGENT and not (self.toolbox.tools or self._interactions):
            return "it has no tools. Set rollout.multi_turn.tools or rollout.multi_turn.tool_config_path."
        return None

    def check_template(self, template: ChatTemplate) -> None:
        """Check that every custom agent has rows, and that the chat template can render the turns of those in use.

        Call this once every row has been through `check`.
        """
        if unused := sorted({*self.environments, *self.graphs, *self.programs} - self._interactions.keys() - self.used):
            raise ConfigError(f"No row has the agent {unused[0]}. Name it in agent_name or {_KEY}.default_agent_loop.")
        if self.used <= {SINGLE_TURN}:
            if self.toolbox.tools or self._interactions:
                logger.info("No row meets the tools or interactions: every row's agent is %s.", SINGLE_TURN)
            return
        if self.toolbox.tools and self.used <= {SINGLE_TURN, *self.programs, *self._libraries}:
            logger.warning("No row meets the tools of rollout.multi_turn: programs and libraries bring their own.")
        replies, parser = get_reply_encoder(template), get_turn_parser(template, self._tool_format)
        try:
            replies.check(self.toolbox.schemas)
        except ValueError as error:
            raise ConfigError(f"Episodes of several turns need another model.custom_chat_template: {error}") from None
        if not (self.toolbox.tools or any(getattr(graph, "binds_tools", False) for graph in self.graphs.values())):
            return
        parser.check()
        if mismatch := parser.describe_mismatch():
            logger.warning("%s", mismatch)
        template.check_writes_tool_schemas()
        if replies.tool_role != "tool":
            logger.info("The chat template has no tool role, so the tools reply as the user.")

    def get_tool_schemas(self, row: Row) -> ToolSchemas:
        """Return the schemas of the tools that a row's prompt shows. Graphs, programs and libraries have their own."""
        name = self.get_agent_name(row)
        uses_toolbox = name not in (SINGLE_TURN, *self.graphs, *self.programs, *self._libraries)
        return self.toolbox.get_schemas(row) if uses_toolbox else row.tools

    def start(self, logs: Path, recoveries: Recoveries) -> None:
        """Open the gateway, and create the pools of processes, which start on first use and log to `logs`."""
        if self.programs or self._libraries:
            from verl_like.agents.environments.libraries.runner import LibraryRunner
            from verl_like.agents.gateway.server import Gateway
            from verl_like.agents.programs.runner import ProgramRunner

            self._gateway = gateway = Gateway(self._gateway_config)
            self._runners = {
                name: ProgramRunner(name, spec, gateway, logs, recoveries) for name, spec in self.programs.items()
            }
            for name, environment in self._libraries.items():
                self._runners[name] = LibraryRunner(name, environment, gateway, logs, recoveries)
        self._pools = {name: EnvironmentPool(name, spec, logs, recoveries) for name, spec in self._classes.items()}

    async def run_episode(self, conversation: Conversation) -> None:
        """Run one episode with the agent of its row."""
        if (name := self.get_agent_name(conversation.row)) in self._pools:
            await self._pools[name].run_episode(conversation, partial(run_multi_turn, conversation, self.toolbox))
        else:
            await (self._runners.get(name) or self._agents[name])(conversation)

    async def close(self) -> None:
        """Stop the processes and the gateway, and shut the tools down."""
        for pool in self._pools.values():
            pool.close()
        for runner in self._runners.values():
            runner.close()
        if self._gateway:
            await self._gateway.close()
        await self.toolbox.close()


def _read_environment(entry: Any, key: str, step_timeout: float) -> EnvironmentSpec | LibraryEnvironment:
    if names_library(entry):
        return LibraryEnvironment(entry, key, step_timeout)
    return validate_document({"class_name": entry} if isinstance(entry, str) else entry, key, EnvironmentSpec)


def _load_interactions(path: str | None) -> Iterator[tuple[str, EnvironmentSpec]]:
    """Read verl's interaction config, and yield each interaction as a named environment."""
    if not path:
        return
    for entry in read_document(path, "rollout.multi_turn.interaction_config_path", InteractionFile).interaction:
        name = entry.name or re.split("[.:]", entry.class_name)[-1].removesuffix("Interaction").lower()
        yield name, EnvironmentSpec(class_name=entry.class_name, config={**(entry.config or {}), "name": name})


def _load_graph(path: str, key: str) -> AgentLoop:
    if not importlib.util.find_spec("langgraph"):
        raise ConfigError(f"{key} needs LangGraph: pip install '.[langgraph]'")
    from verl_like.agents.langgraph import GraphAgent

    return GraphAgent(path, key)
