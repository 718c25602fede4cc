"""An Active Record project crosses by the manual's recipe."""

import shutil
import subprocess
from functools import partial

import pytest

from applications.helpers import apply_diff, copy_project
from applications.league import ROOT, league, printed
from support import need

pytestmark = pytest.mark.slow

URL = "postgresql://{user}:{password}@{host}:{port}/{dbname}"
COLUMN = {"lookup": "caseless", "legacy.storage": "text"}
# Rails dumps structure.sql with these options.
STRUCTURE = "pg_dump --schema-only --no-privileges --no-owner development | psql --quiet test\n"


@pytest.fixture
def versions(tmp_path):
    """The command, and the folders of the old and the new version."""
    ruby = need("ruby")
    if subprocess.run([ruby, "-e", "gem 'activerecord'; gem 'pg'"], capture_output=True).returncode:
        need("ruby-activerecord with ruby-pg")  # No program has this name: it skips or fails.
    old, new = copy_project("rails", tmp_path / "old"), copy_project("rails", tmp_path / "new")
    (early_line,) = printed("rails", "ruby")
    assert early_line in (old / "app/models/player.rb").read_text()
    apply_diff(new, "app/models/player.rb")
    shutil.copy(ROOT / "examples/rails/aegis_attribute.rb", new / "lib")
    return [ruby, "service.rb"], old, new


def test_the_project_crosses_and_returns_behind_its_guards(project, versions):
    command, old, new = versions
    with league(project, "text", guarded=True) as it:
        start = partial(it.start, command, url=URL + "?prepared_statements=false")
        it.cross_and_return(COLUMN, partial(start, old), start(new))


def test_a_model_that_saves_the_new_column_too_keeps_it_closed(project, versions):
    command, old, _ = versions
    model, (early_line,) = old / "app/models/player.rb", printed("rails", "ruby")
    saves_all = "try(:partial_updates=, false); try(:partial_writes=, false)\n"
    hiding = model.read_text().replace(early_line, early_line + saves_all)
    with league(project, "text", guarded=False) as it:
        column = {"table": "public.players", "column": "email", "roles": [it.owner]} | COLUMN
        project.write(column, quiet="1h").to(2)
        for text, code in ((hiding, 0), (hiding.replace(early_line, ""), 3)):
            model.write_text(text)
            it.start(command, old, URL + "?prepared_statements=false").resave("idle 1")
            refusal = project.run("backfill", expect=code).text
            assert project.status()["new_column"] == ("closed" if code else "open")
            project.back_to(2)
        assert "`saves-both` is shut" in refusal


def test_it_crosses_with_prepared_statements(project, versions, make_db):
    command, old, new = versions
    with league(project, "text", guarded=False) as it:
        start = partial(it.start, command, url=URL)
        it.cross(COLUMN, start(old), start(new))

        test = make_db()
        it.copy(STRUCTURE + "".join(printed("rails", "console")), to=test)
        start(new, dsn=test.dsn).call("advanced", "copied")
