"""Tools that the policy can call: users' functions and classes, MCP servers, a calculator and Python."""
