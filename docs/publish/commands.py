"""The command reference, as Markdown, from Typer's description of the commands."""

import typer.main

from boundedpolicies.cli import app

from .pages import format_table


def format_command_reference():
    sections = []
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [parameter for parameter in command.params if _is_argument(parameter)]
        usage = ["boundedpolicies", name, *(argument.name.upper() for argument in arguments)]
        if len(command.params) > len(arguments):
            usage.append("[OPTIONS]")
        sections += [f"## {name}", command.help, f"```text\n{' '.join(usage)}\n```"]
        if command.params:
            rows = map(_describe_parameter, command.params)
            sections.append(format_table(["Argument", "Default", "Meaning"], rows).strip())
    return "\n" + "\n\n".join(sections) + "\n"


def _is_argument(parameter):
    return parameter.param_type_name == "argument"


def _describe_parameter(parameter):
    name = parameter.name.upper() if _is_argument(parameter) else parameter.opts[0]
    if parameter.required:
        default = "required"
    elif parameter.default is None or parameter.default is False:
        default = ""
    else:
        default = f"`{parameter.default}`"
    return [f"`{name}`", default, parameter.help]


TABLES = {"commands-reference": format_command_reference}
