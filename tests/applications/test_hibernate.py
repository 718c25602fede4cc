"""A Hibernate project crosses by the manual's recipe."""

import shutil
import subprocess
import tomllib
from functools import partial

import pytest

from applications.helpers import HERE, apply_diff, copy_project
from applications.league import ROOT, TABLES, league, printed
from support import need
from support.java import QUICK_START, class_path

pytestmark = pytest.mark.slow

VERSIONS = ("6.6.53.Final", "7.4.17.Final")
URL = "jdbc:postgresql://{host}:{port}/{dbname}?user={user}&password={password}"


@pytest.fixture(scope="module", params=VERSIONS)
def versions(request, tmp_path_factory):
    """The command, and the compiled folders of the old and the new version."""
    java, javac = need("java"), need("javac")
    pom = HERE / "projects/hibernate/pom.xml"
    jars = class_path(pom, request.config.cache, f"-Dhibernate.version={request.param}")
    old, new = (copy_project("hibernate", tmp_path_factory.mktemp(it)) for it in ("old", "new"))
    apply_diff(new, "Player.java")
    shutil.copy(ROOT / "examples/hibernate/Plaintext.java", new)
    for query in printed("hibernate", "hql") + printed("hibernate", "sql"):
        (new / f"{query.split()[0]}.query").write_text(query)
    for folder in (old, new):
        options = [f"-J{it}" for it in QUICK_START] + ["-encoding", "UTF-8", "-proc:none"]
        subprocess.run([javac, *options, "-cp", jars, *folder.glob("*.java")], check=True)
    return [java, *QUICK_START, "-cp", jars, "Service"], old, new


def printed_column():
    (column,) = tomllib.loads(*printed("hibernate", "toml"))["columns"]
    del column["roles"], column["legacy"]
    return column


def test_the_project_crosses_and_returns_behind_its_guards(project, versions):
    command, old, new = versions
    url = URL + "&prepareThreshold=0"
    with league(project, "bytea", guarded=True) as it:
        start = partial(it.start, command, url=url)
        it.cross_and_return(printed_column(), partial(start, old), start(new))


def test_it_crosses_with_prepared_statements_and_a_reader_of_its_own(project, versions, make_db):
    command, old, new = versions
    column, function = printed_column() | {"reader": None}, (new / "CREATE.query").read_text()
    with league(project, "bytea", guarded=False) as it:
        start = partial(it.start, command, url=URL + "&prepareThreshold=1")
        it.cross(column, start(old), start(new), before_deploy=function)

        test = make_db()
        test.conn.execute(f"ALTER DATABASE {test.name} OWNER TO {it.owner}")
        test.connect(it.owner).execute(TABLES.format(storage="bytea"))
        it.copy(*printed("hibernate", "console"), to=test)
        test.connect(it.owner).execute(function)
        start(new, dsn=test.dsn_as(it.owner)).call("advanced", "copied")
