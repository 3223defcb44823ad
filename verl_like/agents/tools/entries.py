"""The layout of a file of tools, which is verl's, and of MCP's own list of servers."""

from typing import Any, Self

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, Field, field_validator, model_validator

from verl_like.config.files.documents import Strict
from verl_like.config.files.limits import check_interpolations
from verl_like.config.settings import note_secrets


def with_variables(value: Any) -> Any:
    """`${oc.env:NAME}` keeps a key out of the file."""
    check_interpolations(value)
    note_secrets(value)
    try:
        return OmegaConf.to_container(OmegaConf.create(value or {}), resolve=True)
    except (OmegaConfBaseException, AssertionError, RecursionError) as error:
        raise ValueError(str(error).splitlines()[0]) from None


class MCPServer(BaseModel, coerce_numbers_to_str=True):
    command: str | None = None
    args: list[str] = Field(default_factory=list)
    env: dict[str, str] | None = None
    url: str | None = None
    headers: dict[str, str] = Field(default_factory=dict)

    _resolved = field_validator("env", "headers", mode="before")(with_variables)


class MCPServers(BaseModel):
    servers: dict[str, MCPServer] = Field(alias="mcpServers")


class MCPEntry(MCPServer, extra="forbid"):
    mcp_servers_config_path: str | None = None
    tool_selected_list: list[str] | None = None

    @model_validator(mode="after")
    def _names_one_place(self) -> Self:
        if sum(map(bool, (self.command, self.url, self.mcp_servers_config_path))) != 1:
            raise ValueError("give one of command, url and mcp_servers_config_path")
        return self


class ToolEntry(Strict):
    class_name: str | None = None
    config: dict[str, Any] = Field(default_factory=dict)
    tool_schema: dict[str, Any] | None = None
    mcp: MCPEntry | None = None

    _resolved = field_validator("config", mode="before")(with_variables)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not (self.class_name or self.mcp):
            raise ValueError("give a class_name, or mcp")
        function = self.tool_schema and self.tool_schema.get("function")
        if self.tool_schema and not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise ValueError("tool_schema needs function.name")
        return self


class ToolFile(Strict):
    tools: list[ToolEntry]
