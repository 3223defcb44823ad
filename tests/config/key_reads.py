"""Prints, as JSON, the attributes of config classes that the product reads, with each object's type inferred by mypy.

Run it as a process of its own, since mypy changes the interpreter's garbage collection and recursion limit.
"""

import ast
import gc
import json
import os
from collections.abc import Iterator
from pathlib import Path

from mypy import build
from mypy.find_sources import create_source_list
from mypy.nodes import MemberExpr
from mypy.options import Options
from mypy.server.subexpr import get_subexpressions
from mypy.types import Instance, flatten_nested_unions, get_proper_type

# Validating a key, or printing it, does not give it an effect.
_CONFIG_PACKAGE = "verl_like.config"


def find_reads() -> Iterator[tuple[str, str]]:
    """Yield the class and attribute of each read of a config object's attribute outside the config package."""
    options = Options()
    options.incremental = False
    options.cache_dir = os.devnull
    options.python_executable = None  # Third-party packages stay unread, which keeps this to seconds.
    options.ignore_missing_imports = options.export_types = options.preserve_asts = True
    result = build.build(create_source_list(["verl_like"], options), options)
    for name, module in result.files.items():
        if not name.startswith("verl_like") or name.startswith(_CONFIG_PACKAGE):
            continue
        loads = {
            (node.end_lineno, node.attr)
            for node in ast.walk(ast.parse(Path(module.path).read_bytes()))
            if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)
        }
        for node in get_subexpressions(module):
            if isinstance(node, MemberExpr) and (node.end_line, node.name) in loads and node.expr in result.types:
                for owner in map(get_proper_type, flatten_nested_unions([result.types[node.expr]])):
                    if isinstance(owner, Instance) and owner.type.fullname.startswith(_CONFIG_PACKAGE):
                        yield owner.type.name, node.name


if __name__ == "__main__":
    gc.disable()
    print(json.dumps(sorted(set(find_reads()))), flush=True)
    os._exit(0)  # Freeing mypy's trees would take a second.
