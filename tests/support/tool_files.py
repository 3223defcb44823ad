"""A tool config file."""

import json

KEY = "rollout.multi_turn"


def tool_file(directory, *entries):
    (directory / "tools.yaml").write_text(json.dumps({"tools": entries}))
    return f"{KEY}={{enable: true, tool_config_path: '{directory / 'tools.yaml'}'}}"
