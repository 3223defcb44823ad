"""Parsing Python code, which never runs it."""

import ast
import builtins
import symtable
import threading
import warnings

_LOCK = threading.Lock()  # The filters of warnings belong to the whole process.


def parse(source: str, what: str) -> ast.Module:
    """Parse a task's code, which must compile. Raises ValueError, in which `what` names it."""
    with _LOCK, warnings.catch_warnings(action="ignore"):  # Such as those for "\d" in a string.
        try:
            compile(source, what, "exec", dont_inherit=True)  # This finds more, such as a stray `return`.
            return ast.parse(source)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise ValueError(f"{what} is not valid Python: {error}.") from None


def try_parse(source: str) -> ast.Module | None:
    """Parse any code as a module. Returns None if it is not one, as a function's body is not.

    It is not compiled, since nested `finally` clauses make that take exponential time. So rarer errors go unnoticed.
    """
    with _LOCK, warnings.catch_warnings(action="ignore"):
        try:
            tree = ast.parse(source)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return None
    nodes: list[ast.AST] = [tree]
    for node in nodes:
        if isinstance(node, ast.Return | ast.Yield | ast.YieldFrom | ast.Nonlocal):
            return None
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            nodes.extend(ast.iter_child_nodes(node))
    return tree


def find_missing_names(source: str) -> set[str]:
    """Find the global names that code reads, but does not import or define at its top level."""
    with _LOCK, warnings.catch_warnings(action="ignore"):
        try:
            module = symtable.symtable(source, "code", "exec")
        except (SyntaxError, RecursionError):  # It will not compile either.
            return set()
    defined = {each.get_name() for each in module.get_symbols() if each.is_imported() or each.is_assigned()}
    tables, read = [module], set[str]()
    for table in tables:
        tables.extend(table.get_children())
        read.update(each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced())
    return read.difference(defined, vars(builtins))


def list_bound_names(node: ast.AST) -> list[str]:
    """List the names that one node assigns, defines or imports."""
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.ExceptHandler(name=str(name)):
            return [name]
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return [node.name]
        case ast.Import() | ast.ImportFrom():
            return [alias.asname or alias.name.partition(".")[0] for alias in node.names]
        case ast.Assign():
            return [name for target in node.targets for name in list_bound_names(target)]
    return []
