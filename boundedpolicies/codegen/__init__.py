"""Prints values and calls as Python source, for `Choice.code` and `diagnose`'s next call."""

from .printer import CodePrinter, Expression, get_import_path

__all__ = ["CodePrinter", "Expression", "get_import_path"]
