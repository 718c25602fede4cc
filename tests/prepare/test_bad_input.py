"""Bytes that are not text, files that never end, and key commands that fail."""

import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest

from support.project import create_player

BAD = os.fsdecode(b"caf\xe9")
KEYS_PAGE = (Path(__file__).parents[2] / "docs" / "keys.md").read_text()


@pytest.fixture(autouse=True)
def player(db):
    create_player(db, 1)


def test_a_byte_that_is_not_utf8_is_refused_where_it_would_reach_the_server(project):
    for arguments in (
        ["keys", "grant", "pii", BAD],
        ["init", "--plain", f"player.{BAD}"],
        ["drop", "--override", "soak", "--reason", BAD],
        ["plan", "--dsn", f"password={BAD}"],
    ):
        said = project.run(*arguments, expect=2).err
        assert f"Argument {len(arguments)} is not valid UTF-8" in said and "caf" not in said
    usual = project.env
    for name in ("AEGIS_MIGRATE_DSN", "PGOPTIONS", "PGHOST", "PGAPPNAME"):
        project.env = usual | {name: BAD}
        assert f"{name} is not valid UTF-8" in project.run("plan", expect=2).err
    project.env = usual | dict.fromkeys(("SUDO_USER", "USER", "PGP_UNRELATED"), BAD)
    project.run("add-columns")
    assert "caf?@" in project.run("history", "--json").out


def test_what_never_ends_is_refused(project):
    endless = {"file": "/dev/zero"}
    for arguments in (["plan", "-p"], ["trial", "--sql"]):
        assert "larger than the limit" in project.run(*arguments, "/dev/zero", expect=2).err
    (project.folder / "lines").write_text("a\n" * 1_000_000)
    for fields, root, code, said in [
        ({"legacy.secret": endless}, None, 2, "larger than the limit"),
        ({}, endless, 2, "larger than the limit"),
        ({}, {"command": "yes"}, 1, "printed more than"),
        ({}, {"file": "lines"}, 2, "too much in"),
    ]:
        assert said in project.write(fields, root=root).run("add-columns", expect=code).err


def test_a_command_that_prints_nothing_is_not_taken_for_a_bad_key(project):
    said = project.write(root={"command": "false | cat"}).run("add-columns", expect=1).err
    assert "printed nothing" in said and "pipeline" in said


@pytest.mark.parametrize(("heading", "program"), [("AWS KMS", "aws"), ("Vault transit", "vault")])
def test_a_recipe_fails_when_its_service_does(project, heading, program):
    section = KEYS_PAGE.split(f"### {heading}")[1]
    make, toml = re.findall(r"(?s)```\w+\n(.*?)```", section)[:2]
    project.write(root=tomllib.loads(toml)["keys"]["root"])
    project.env["PATH"] = f"{project.folder}:{os.environ['PATH']}"

    def make_key(answer):
        (project.folder / program).write_text(f"#!/bin/sh\n{answer}\n")
        (project.folder / program).chmod(0o755)
        done = subprocess.run(["sh", "-c", make], cwd=project.folder, env=os.environ | project.env)
        return done.returncode, len(list(project.folder.glob("root.key.*")))

    assert make_key("exit 7") == (7, 0)
    assert "exited with 7" in project.run("add-columns", expect=1).err
    assert make_key("head -c 32 root.key | base64") == (0, 1)
    project.run("keys", "init")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_a_secret_in_another_encoding_is_refused_for_that(project, encoding):
    for text, fields in [("päss", {}), ('{"1": "päss"}', {"legacy.secret_by": "id"})]:
        (project.folder / "saved").write_text(text, encoding=encoding)
        project.write({"legacy.secret": {"file": "saved"}} | fields)
        assert "Save it as UTF-8" in project.run("add-columns", expect=2).err


def test_what_came_with_pasted_tenants_is_named(project):
    project.write({"legacy.secret": {"file": "pasted"}, "legacy.secret_by": "id"})
    for text, cause in [
        ('```json\n{"1": "hidden"}\n```', "Line 1 has a code fence"),
        ('{\n"1":\xa0"hidden"}', "Line 2 has a no-break"),
        ("{\u201c1\u201d: \u201chidden\u201d}", "curly quotes"),
    ]:
        (project.folder / "pasted").write_text(text)
        said = project.run("plan", expect=2).err
        assert cause in said and "hidden" not in said
