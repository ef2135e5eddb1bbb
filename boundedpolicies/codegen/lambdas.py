"""Recovers the source of a function that cannot be imported, such as a schedule's closure."""

import ast
import inspect
import linecache
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_SCOPE_NODES = (ast.Lambda, ast.comprehension, ast.NamedExpr)


def format_lambda(function: types.FunctionType, format_value: Callable[[Any], str]) -> str | None:
    """Return `function` as a lambda expression, with the values that it captures written in place.

    Args:
        function: A lambda, or a function whose body is one `return` statement.
        format_value: Gives the source of a captured value.

    Returns:
        None if no lambda expression is certain to compute the same: the source is unavailable or
        was edited, or the function has several statements, default arguments or mutable state.
    """
    if function.__defaults__ or function.__kwdefaults__ or vars(function):
        return None
    definition = _find_definition(function.__code__)
    if definition is None:
        return None
    body = _get_returned_expression(definition)
    if body is None or any(isinstance(node, _SCOPE_NODES) for node in ast.walk(body)):
        return None
    variables = inspect.getclosurevars(function)
    captured = {**variables.globals, **variables.nonlocals}
    if not all(map(_is_constant, captured.values())):
        return None

    class ConstantInliner(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            if node.id not in captured or node.id in function.__code__.co_varnames:
                return node
            return ast.parse(format_value(captured[node.id]), mode="eval").body

    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return ast.unparse(ast.Lambda(definition.args, ConstantInliner().visit(body)))


def _find_definition(code: types.CodeType) -> ast.Lambda | ast.FunctionDef | None:
    """Return the syntax tree of `code`, if its file still compiles to the same bytecode."""
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        compiled = compile(tree, code.co_filename, "exec", dont_inherit=True)
    except SyntaxError:
        return None
    if code not in _iterate_code_objects(compiled):
        return None
    definitions = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Lambda | ast.FunctionDef)
        and node.lineno == code.co_firstlineno
        and getattr(node, "name", "<lambda>") == code.co_name
    ]
    if len(definitions) > 1:
        # Of several lambdas on one line, it is the one whose body an instruction spans exactly.
        positions = set(code.co_positions())
        definitions = [
            node
            for node in definitions
            if isinstance(node, ast.Lambda) and _get_position(node.body) in positions
        ]
    return definitions[0] if len(definitions) == 1 else None


def _iterate_code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_code_objects(constant)


def _get_position(node: ast.expr) -> tuple[int | None, ...]:
    return node.lineno, node.end_lineno, node.col_offset, node.end_col_offset


def _get_returned_expression(definition: ast.Lambda | ast.FunctionDef) -> ast.expr | None:
    if isinstance(definition, ast.Lambda):
        return definition.body
    match definition.body:
        case [ast.Return(value)] | [ast.Expr(ast.Constant()), ast.Return(value)]:
            return value
    return None


def _is_constant(value: Any) -> bool:
    """Return whether building `value` anew in every call is the same as capturing it."""
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    if isinstance(value, types.FunctionType | type):
        return "<" not in value.__qualname__  # Neither a lambda nor local to a function.
    return isinstance(
        value,
        int | float | str | None | np.generic | types.ModuleType | types.BuiltinFunctionType,
    )
