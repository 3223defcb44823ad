"""The agents of a run, and which of them takes a row."""

import importlib.util
import logging
import re
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path

from verl_like.agents.conversation import Conversation
from verl_like.agents.environments.pool import EnvironmentPool
from verl_like.agents.environments.spec import EnvironmentSpec, InteractionFile
from verl_like.agents.loops import many_turns, single_turn
from verl_like.agents.tools.loading import load_tools
from verl_like.agents.tools.toolbox import Toolbox
from verl_like.chat.template import ChatTemplate, Schemas
from verl_like.config.files.documents import read_document, validated
from verl_like.config.keys import AUTO
from verl_like.config.schema import RolloutConfig
from verl_like.config.sections.episodes import SINGLE_TURN, TOOL_AGENT
from verl_like.data.rows import Records, Row
from verl_like.errors import ConfigError, suggestion
from verl_like.tracking.recoveries import Recoveries

logger = logging.getLogger(__name__)

Agent = Callable[[Conversation], Awaitable[None]]

_KEY = "rollout.agent"


class Roster:
    """Built with the run's inputs. `start` comes before the first episode, and `close` after the last."""

    def __init__(self, config: RolloutConfig) -> None:
        self.toolbox = Toolbox(load_tools(config.multi_turn))
        self.environments = {
            name: validated(
                {"class_name": entry} if isinstance(entry, str) else entry,
                f"{_KEY}.environments.{name}",
                EnvironmentSpec,
            )
            for name, entry in config.agent.environments.items()
        }
        self._interactions = dict(_interactions(config.multi_turn.interaction_config_path))
        self._agents: dict[str, Agent] = {
            SINGLE_TURN: single_turn,
            TOOL_AGENT: partial(many_turns, toolbox=self.toolbox),
        }
        own = [*self.environments, *self._interactions, *config.agent.graphs]
        for name in own:
            if not re.fullmatch(r"[\w-]+", name) or name in self._agents or own.count(name) > 1:
                raise ConfigError(f"{_KEY}: the name {name} is taken, or has other than letters, digits, _ and -.")
        self.environments |= self._interactions
        for name, spec in self.environments.items():
            spec.load(f"{_KEY}.environments.{name}")
        self.graphs = {name: _graph(str(path), f"{_KEY}.graphs.{name}") for name, path in config.agent.graphs.items()}
        self._agents |= self.graphs
        self._pools: dict[str, EnvironmentPool] = {}
        self.used: set[str] = set()

        self._default = config.agent.default_agent_loop
        if self._default == AUTO:
            only = [name for name in own if name not in self._interactions and not self._brings_tasks(name)]
            has_tools = config.multi_turn.enable and (self.toolbox.tools or self._interactions)
            self._default = only[0] if len(only) == 1 else TOOL_AGENT if has_tools else SINGLE_TURN
        if problem := self._problem(self._default):
            raise ConfigError(f"{_KEY}.default_agent_loop={self._default}: {problem}")

    def _brings_tasks(self, name: str) -> bool:
        return name in self.environments and hasattr(self.environments[name].load(name), "tasks")

    def tasks(self, split: str) -> list[Records]:
        return [spec.tasks(name, split) for name, spec in self.environments.items() if self._brings_tasks(name)]

    def name_for(self, row: Row) -> str:
        name = row.agent or self._default
        if name == TOOL_AGENT and self._interactions:
            wanted = (row.extra_info.get("interaction_kwargs") or {}).get("name")
            return wanted or (next(iter(self._interactions)) if len(self._interactions) == 1 else name)
        return name

    def check(self, row: Row) -> str:
        """The name of its agent. Raises ValueError."""
        if (name := self.name_for(row)) not in self.used:
            if problem := self._problem(name):
                raise ValueError(f"its agent is {name}: {problem}")
            self.used.add(name)
        return name

    def _problem(self, name: str) -> str | None:
        known = [*self._agents, *self.environments]
        if name not in known:
            return f"there is no such agent, only {', '.join(known)}.{suggestion(name, known)}"
        if name == TOOL_AGENT and not (self.toolbox.tools or self._interactions):
            return "it has no tools. Set rollout.multi_turn.tools or rollout.multi_turn.tool_config_path."
        return None

    def check_template(self, template: ChatTemplate) -> None:
        """Once every row has been checked."""
        if idle := sorted({*self.environments, *self.graphs} - self._interactions.keys() - self.used):
            raise ConfigError(f"No row has the agent {idle[0]}. Name it in agent_name or {_KEY}.default_agent_loop.")
        if self.used <= {SINGLE_TURN}:
            if self.toolbox.tools or self._interactions:
                logger.info("No row meets the tools or interactions: every row's agent is %s.", SINGLE_TURN)
            return
        try:
            template.bridge([{"role": "user", "content": "?"}], ())
            if self.toolbox.tools and not template.shows(self.toolbox.schemas):
                logger.warning("The chat template leaves the tools' schemas out, so the prompts must describe them.")
        except ValueError as error:
            raise ConfigError(f"Episodes of several turns need another model.custom_chat_template: {error}") from None
        if self.toolbox.tools and not template.has_tool_role:
            logger.info("The chat template has no tool role, so the tools reply as the user.")

    def tools_of(self, row: Row) -> Schemas:
        """Those that its prompt shows. A graph binds its own."""
        name = self.name_for(row)
        return row.tools or (() if name == SINGLE_TURN or name in self.graphs else self.toolbox.schemas)

    def start(self, logs: Path, recoveries: Recoveries) -> None:
        self._pools = {name: EnvironmentPool(name, spec, logs, recoveries) for name, spec in self.environments.items()}

    async def play(self, conversation: Conversation) -> None:
        if (name := self.name_for(conversation.row)) in self._pools:
            await self._pools[name].host(conversation, partial(many_turns, conversation, self.toolbox))
        else:
            await self._agents[name](conversation)

    async def close(self) -> None:
        for pool in self._pools.values():
            pool.close()
        await self.toolbox.close()


def _interactions(path: str | None) -> Iterator[tuple[str, EnvironmentSpec]]:
    listed = (
        read_document(path, "rollout.multi_turn.interaction_config_path", InteractionFile).interaction if path else []
    )
    for entry in listed:
        name = entry.name or re.split("[.:]", entry.class_name)[-1].removesuffix("Interaction").lower()
        yield name, EnvironmentSpec(class_name=entry.class_name, config={**(entry.config or {}), "name": name})


def _graph(path: str, key: str) -> Agent:
    if not importlib.util.find_spec("langgraph"):
        raise ConfigError(f"{key} needs LangGraph: pip install '.[langgraph]'")
    from verl_like.agents.langgraph import GraphAgent

    return GraphAgent(path, key)
