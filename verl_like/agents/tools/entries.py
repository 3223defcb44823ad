"""The schemas of verl's tool config file, and of MCP's own list of servers."""

from typing import Any, Self

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, Field, field_validator, model_validator

from verl_like.config.files.documents import StrictModel
from verl_like.config.files.limits import check_interpolations
from verl_like.config.settings import register_unresolved_secrets


def resolve_variables(value: Any) -> Any:
    """Resolve interpolations such as `${oc.env:NAME}`, with which a file need not hold an API key."""
    check_interpolations(value)
    register_unresolved_secrets(value)
    try:
        return OmegaConf.to_container(OmegaConf.create(value or {}), resolve=True)
    except (OmegaConfBaseException, AssertionError, RecursionError) as error:
        raise ValueError(str(error).splitlines()[0]) from None


class MCPServer(BaseModel, coerce_numbers_to_str=True):
    """How to reach an MCP server: a command to start, or a URL."""

    command: str | None = None
    args: list[str] = Field(default_factory=list)
    env: dict[str, str] | None = None
    url: str | None = None
    headers: dict[str, str] = Field(default_factory=dict)

    _resolve = field_validator("env", "headers", mode="before")(resolve_variables)


class MCPServers(BaseModel):
    """A file of servers in MCP's own format."""

    servers: dict[str, MCPServer] = Field(alias="mcpServers")


class MCPEntry(MCPServer, extra="forbid"):
    """The `mcp` section of a tool entry: one server or a file of them, and which of their tools to use."""

    mcp_servers_config_path: str | None = None
    tool_selected_list: list[str] | None = None

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if sum(map(bool, (self.command, self.url, self.mcp_servers_config_path))) != 1:
            raise ValueError("give one of command, url and mcp_servers_config_path")
        return self


class ToolEntry(StrictModel):
    """One entry of the tool config file: a function or class, or an MCP section."""

    class_name: str | None = None
    config: dict[str, Any] = Field(default_factory=dict)
    tool_schema: dict[str, Any] | None = None
    mcp: MCPEntry | None = None

    _resolve = field_validator("config", mode="before")(resolve_variables)

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if not (self.class_name or self.mcp):
            raise ValueError("give a class_name, or mcp")
        function = self.tool_schema and self.tool_schema.get("function")
        if self.tool_schema and not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise ValueError("tool_schema needs function.name")
        return self


class ToolFile(StrictModel):
    """The file that rollout.multi_turn.tool_config_path names."""

    tools: list[ToolEntry]
