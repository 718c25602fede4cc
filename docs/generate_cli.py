"""Rewrites the generated part of cli.md from the code: python docs/generate_cli.py"""

import inspect
from pathlib import Path

from typer.main import get_command

from aegis_migrate.cli.app import app
from aegis_migrate.reports.metrics import GAUGES, PREFIX

MARK = "<!-- The rest is written by generate_cli.py. -->"
SHARED = ("--playbook", "--dsn")


def updated(page):
    lines = [MARK, "", "## Metrics", "", "Each is a gauge, and has the label `migration` too.", ""]
    lines += ["| Metric | Labels | Meaning |", "|---|---|---|"]
    for name, (labels, meaning) in GAUGES.items():
        lines.append(row(f"`{PREFIX}{name}`", ", ".join(f"`{it}`" for it in labels), meaning))
    lines += ["", "## Commands"]
    for name, command in commands(get_command(app)):
        lines += ["", *section(name, command)]
    return page.split(MARK)[0] + "\n".join(lines) + "\n"


def commands(group, words=()):
    for name, command in group.commands.items():
        if command.hidden:
            continue
        if getattr(command, "invoke_without_command", True):
            yield " ".join([*words, name]), command
        if hasattr(command, "commands"):
            yield from commands(command, (*words, name))


def section(name, command):
    own = [p for p in command.params if p.opts[0] not in SHARED and not getattr(p, "hidden", False)]
    lines = [f"### `{name}`", "", inspect.cleandoc(command.help or "")]
    if own:
        lines += ["", "| Option | Meaning |", "|---|---|"]
        lines += [row(f"`{spelling(each)}`", meaning(each)) for each in own]
    return lines


def spelling(param):
    if param.param_type_name == "argument":
        return param.metavar or param.name.upper()
    names = ", ".join([*param.opts, *param.secondary_opts])
    return names if param.is_flag else f"{names} {param.metavar or param.name.upper()}"


def meaning(param):
    parts = [param.help or ""]
    if param.default and param.default is not True and not param.required:
        parts.append(f"Default: `{getattr(param.default, 'value', param.default)}`.")
    if param.envvar:
        parts.append(f"Variable: `{param.envvar}`.")
    return " ".join(parts).strip()


def row(*cells):
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


if __name__ == "__main__":
    path = Path(__file__).with_name("cli.md")
    path.write_text(updated(path.read_text(encoding="utf-8")), encoding="utf-8")
