"""Building the tools that the config names."""

import importlib.util
import inspect
from collections import Counter

from verl_like.agents.tools.calculator import calculator
from verl_like.agents.tools.entries import MCPEntry, MCPServer, MCPServers, ToolEntry, ToolFile
from verl_like.agents.tools.python import PythonConfig, PythonTool
from verl_like.agents.tools.tool import ClassTool, FunctionTool, Tool
from verl_like.config.files.documents import read_document, validate_document
from verl_like.config.sections.agents import MultiTurnConfig
from verl_like.errors import ConfigError, UserError, describe_error, describe_user_code_error
from verl_like.plugins import is_import_path, load_callable

_PYTHON_TOOL_NAMES = ("python", "verl.tools.sandbox_fusion_tools.SandboxFusionTool")


def load_tools(config: MultiTurnConfig) -> list[Tool]:
    """Build the tools of rollout.multi_turn.tools and of the tool config file. Their names must differ."""
    tools: list[Tool] = []
    for key, entry in _list_entries(config):
        tools += _load_mcp_tools(entry.mcp, key) if entry.mcp else [_load_tool(entry, key)]
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:
            raise ConfigError(f"{count} tools are called {name}. Rename one.")
    return tools


def list_python_configs(config: MultiTurnConfig) -> list[PythonConfig]:
    """Return the config of each Python tool, without building any tool."""
    entries = _list_entries(config)
    return [_read_python_config(entry, key) for key, entry in entries if entry.class_name in _PYTHON_TOOL_NAMES]


def _list_entries(config: MultiTurnConfig) -> list[tuple[str, ToolEntry]]:
    """List the tools' entries, each after the key or place in the file that gives it."""
    entries = [("rollout.multi_turn.tools", ToolEntry(class_name=name)) for name in config.tools or ()]
    if path := config.tool_config_path:
        listed = read_document(path, "rollout.multi_turn.tool_config_path", ToolFile).tools
        entries += [(f"{path}, tools[{index}]", entry) for index, entry in enumerate(listed)]
    return entries


def _read_python_config(entry: ToolEntry, key: str) -> PythonConfig:
    return validate_document(entry.config, f"{key}, the python tool's config", PythonConfig)


def _load_tool(entry: ToolEntry, key: str) -> Tool:
    name = str(entry.class_name)
    if name in _PYTHON_TOOL_NAMES:
        return PythonTool(_read_python_config(entry, key), entry.tool_schema)
    if name != "calculator" and not is_import_path(name):
        raise ConfigError(f"{key}: {name} is not calculator, python or path/file.py:name.")
    target = calculator if name == "calculator" else load_callable(name, key)
    if not inspect.isclass(target):
        return FunctionTool(target, entry.tool_schema)
    try:
        return ClassTool(target, entry.config, entry.tool_schema)
    except UserError:
        raise
    except Exception as error:
        raise ConfigError(
            f"{describe_user_code_error(error) or describe_error(error)}\n{key}: cannot build {name}."
        ) from None


def _load_mcp_tools(entry: MCPEntry, key: str) -> list[Tool]:
    if not importlib.util.find_spec("mcp"):
        raise ConfigError(f"{key} is an MCP server. Install the mcp extra: pip install '.[mcp]'")
    from verl_like.agents.tools.mcp import list_server_tools

    servers: list[MCPServer] = [entry]
    if entry.mcp_servers_config_path:
        servers = list(read_document(entry.mcp_servers_config_path, f"{key}, mcp", MCPServers).servers.values())
    tools = [tool for server in servers for tool in list_server_tools(server, entry.tool_selected_list)]
    if missing := set(entry.tool_selected_list or ()) - {tool.name for tool in tools}:
        raise ConfigError(f"{key}: no server has the tool {min(missing)}.")
    return tools
