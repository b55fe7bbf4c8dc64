#!/usr/bin/env python3
"""Print docs/reference.md, generated from the job schema and the typer commands."""

import json
import typing
from typing import Any

import typer
from pydantic.fields import FieldInfo

from bertjob.cli.main import app
from bertjob.config.schema import iterate_sections, list_job_file_fields


def format_table(header: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table of `rows` under `header`."""
    all_rows = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in all_rows)


def get_literal_values(annotation: object) -> tuple[Any, ...]:
    """Return the values of `annotation` if it is a `Literal`, otherwise an empty tuple."""
    return typing.get_args(annotation) if typing.get_origin(annotation) is typing.Literal else ()


def build_key_row(name: str, field: FieldInfo) -> list[str]:
    """Return the table row (key, default, description) for the pydantic `field` called `name`."""
    if field.is_required():
        default = "required"
    elif field.default is None:
        default = ""
    else:
        default = f"`{json.dumps(field.default)}`"
    description = str(field.description)
    choices = [f"`{json.dumps(value)}`" for value in get_literal_values(field.annotation)]
    if len(choices) > 1:
        description += f" One of {', '.join(choices)}."
    return [f"`{name}`", default, description]


def build_job_key_blocks() -> list[str]:
    """Return the Markdown blocks that document each section of the job schema."""
    sections = dict(iterate_sections())
    blocks = []
    for prefix, section in sections.items():
        rows = [
            build_key_row(name, field)
            for name, field in list_job_file_fields(section).items()
            if f"{prefix}{name}." not in sections and f"{prefix}{name}.N." not in sections
        ]
        title = f"`{prefix.rstrip('.')}`" if prefix else "Top level"
        blocks += [f"### {title}", str(section.__doc__), format_table(["Key", "Default", "Description"], rows)]
    return blocks


def build_parameter_row(parameter: Any, annotation: object) -> list[str]:
    """Return the table row (usage, default, description) for a command's `parameter`, whose type is `annotation`."""
    name = parameter.opts[0]
    if getattr(parameter, "is_flag", False):
        return [f"`{name}`", "", parameter.help]
    metavar = parameter.metavar or "|".join(get_literal_values(annotation)) or "VALUE"
    usage = f"{name} {metavar}" if name.startswith("-") else metavar
    if parameter.required:
        return [f"`{usage}`", "required", parameter.help]
    return [f"`{usage}`", "" if parameter.default is None else f"`{parameter.default}`", parameter.help]


def build_command_blocks() -> list[str]:
    """Return the Markdown blocks that document each command."""
    blocks = []
    for name, command in typer.main.get_command(app).commands.items():
        annotations = typing.get_type_hints(command.callback)
        rows = [build_parameter_row(parameter, annotations[parameter.name]) for parameter in command.params]
        blocks += [f"### `bertjob {name}`", command.help, f"Example: `{command.epilog.removeprefix('Example: ')}`"]
        if rows:
            blocks.append(format_table(["Option", "Default", "Description"], rows))
    return blocks


def build_reference() -> str:
    """Return the text of docs/reference.md."""
    introduction = "Generated from the code: `python scripts/make_reference.py > docs/reference.md`."
    blocks = ["# Reference", introduction, "## Job keys", *build_job_key_blocks()]
    blocks += ["## Commands", *build_command_blocks()]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    print(build_reference(), end="")
