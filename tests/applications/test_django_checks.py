"""Django's system checks stop a project whose constraints or driver would fail in silence."""

import os
import subprocess
import sys

import pytest

UNIQUE = {"lookup": "exact", "unique": True}
BY_TEAM = {"lookup": "exact", "unique": ["team_id"]}


def constraint(arguments):
    return f"constraints = [UniqueConstraint({arguments}, name='{{name}}')]"


# A field's options, its model's Meta, the playbook's column, and the error.
CASES = [
    ("", "", {}, None),
    ("unique=True", "", UNIQUE, None),
    ("unique=True", "", {"lookup": "exact"}, "E002"),
    ("unique=True", "", BY_TEAM, "E002"),
    ("unique=True", "", None, "E003"),
    ("primary_key=True", "", UNIQUE, "E002"),
    ("", "unique_together = [('team', 'pii')]", BY_TEAM, None),
    ("", "unique_together = [('team', 'pii')]", UNIQUE, None),
    ("", "unique_together = [('team', 'pii')]", {}, "E002"),
    ("", "unique_together = [('team', 'id')]", {}, None),
    ("", constraint("fields=['pii', 'team_id']"), BY_TEAM, None),
    ("", constraint("fields=['pii']"), {}, "E002"),
    ("", constraint("fields=['pii', 'team'], nulls_distinct=False"), BY_TEAM, "E002"),
    ("", constraint("F('pii').desc(), 'team'"), BY_TEAM, None),
    ("", constraint("'pii'"), {}, "E002"),
    ("", constraint("Lower('pii')"), UNIQUE | {"lookup": "caseless"}, None),
    ("", constraint("Lower('pii')"), UNIQUE, "E002"),
    ("", constraint("Left('pii', 3)"), UNIQUE, "E002"),
]
HEAD = """from django.db.models import *
from django.db.models.functions import Left, Lower
from aegis_migrate.integrations.django import AegisTextField
class Team(Model): pass
"""
MODEL = """class {name}(Model):
    team = ForeignKey(Team, CASCADE, null=True)
    pii = AegisTextField(key="{name}", {options})
    class Meta:
        db_table = "{name}"
        {meta}
"""
SETTINGS = """INSTALLED_APPS, DEFAULT_AUTO_FIELD = ["app"], "django.db.models.AutoField"
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql"}}
"""


def check(folder, models, settings=""):
    """Each error's object and number. No database is needed."""
    (folder / "app").mkdir(exist_ok=True)
    (folder / "app/__init__.py").touch()
    (folder / "app/models.py").write_text(HEAD + models)
    (folder / "settings.py").write_text(SETTINGS + settings)
    command = [sys.executable, "-B", "-m", "django", "check", "--settings=settings"]
    done = subprocess.run(command, cwd=folder, env=os.environ, capture_output=True, text=True)
    lines = (each.partition(": (aegis_migrate.") for each in done.stderr.splitlines())
    found = {(name, rest[:4]) for name, _, rest in lines if rest}
    assert done.returncode == bool(found), done.stderr
    return found


def model(name, options="", meta=""):
    return MODEL.format(name=name, options=options, meta=meta.format(name=name))


@pytest.mark.parametrize("mode", ["trigger", "application"])
def test_a_unique_constraint_needs_the_playbooks_unique(project, mode):
    cases = {f"t{n}": case for n, case in enumerate(CASES)}
    listed = (
        {"table": it, "key": it} | case[2] for it, case in cases.items() if case[2] is not None
    )
    project.write(*listed, UNIQUE | {"table": "referred"}, dual_write=mode)
    models = "".join(model(name, *case[:2]) for name, case in cases.items())
    models += model("referred", "unique=True")
    models += "class Other(Model): to = ForeignKey(referred, CASCADE, to_field='pii')\n"
    expected = {(f"app.{name}.pii", case[3]) for name, case in cases.items() if case[3]}
    settings = "AEGIS_PLAYBOOKS = ['aegis-migrate.toml']" * (mode == "application")
    assert check(project.folder, models, settings) == expected | {("app.referred.pii", "E002")}


def test_the_playbook_that_a_migration_names_counts(project):
    project.write(UNIQUE).playbook.rename(project.folder / "other.toml")
    (folder := project.folder / "app/migrations").mkdir(parents=True)
    (folder / "__init__.py").touch()
    (folder / "0001_aegis.py").write_text(
        "from django.db import migrations\n"
        "from aegis_migrate.integrations.django import AegisTextField, SwitchField\n"
        "class Migration(migrations.Migration): operations = [\n"
        "    SwitchField('player', 'pii', AegisTextField(key='pii'), playbook='other.toml')]"
    )
    assert not check(project.folder, model("player", "unique=True"))


def test_a_project_that_has_psycopg2_must_agree_to_leave_it(tmp_path):
    (tmp_path / "psycopg2.py").touch()
    assert check(tmp_path, "") == {("?", "E004")}
    assert not check(tmp_path, "", "SILENCED_SYSTEM_CHECKS = ['aegis_migrate.E004']")
