"""Each call of django_calls.txt gives the same with our fields as with Django's, or is refused."""

import difflib
import itertools
import re
import time

import pytest

from aegis_migrate.integrations._watch import FRESH
from applications.helpers import HERE, copy_project
from applications.test_search_path import with_django
from support.ledger import PASSPHRASE

# A column's type and its lookup. django-pgcrypto-fields has a field for each of these.
USUAL = {
    "email": ("varchar(254)", "exact"),
    "nick": ("varchar(8)", "caseless"),
    "note": ("text", None),
    "age": ("integer", "exact"),
    "big": ("bigint", "exact"),
    "amount": ("numeric(8,2)", "exact"),
    "ratio": ("float8", "exact"),
    "day": ("date", "exact"),
    "moment": ("timestamptz", "exact"),
    "hour": ("time", "exact"),
}
ONLY_PLAIN = {
    "small": ("smallint", "exact"),
    "single": ("real", "exact"),
    "code": ("char(5)", "exact"),
    "handle": ("citext", "caseless"),
    "word": ('text COLLATE "und-x-icu"', "caseless"),
    "loose": ("text COLLATE loose", None),
    "ip": ("inet", "exact"),
    "token": ("uuid", "exact"),
    "doc": ("jsonb", None),
    "mood": ("mood", "exact"),
    "padded": ("char(3)", "caseless"),
}
FORMS = ("plain", "pgp")
CARD = {"number": ("text", "exact"), "serial": ("integer", "exact")}
UNIQUE = {"email": True, "number": True, "code": ["team_id"]}
TENANTS = {"north": 1500, "south": 20}
SHARED = """CREATE EXTENSION citext; CREATE SCHEMA north; CREATE SCHEMA south; CREATE SEQUENCE ids;
    CREATE TYPE mood AS ENUM ('sad', 'glad');
    CREATE COLLATION loose (provider = icu, locale = 'und-u-ks-level2', deterministic = false)"""
PEOPLE = r"""
    (1, 'ann', 1, NULL, 'ann@x.example', 'Ann', 'first', 30, 1099511627776, 1.5, 2, '1999-12-31',
        '2024-06-30 23:30:00.005+00', '23:59:01', 1, 0.5, 'ab', 'Ann', 'anna', 'Anna', '10.0.0.1',
        'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '{"a": 1}', 'glad'),
    (2, 'bob', 1, 1, 'bob@x.example', 'bob', '', 41, 9223372036854775807, 10, 0.1, '2024-02-29',
        '2000-01-01 00:00+00', '00:00', 41, 0.1, 'abcde', 'ANN', 'Zoe', 'anna', '2001:db8::1',
        '00000000-0000-0000-0000-000000000000', '[1, "é"]', 'sad'),
    (3, 'cy', 2, 1, '100%s''\@é.example', 'ann', 'Fourth', 30, -5, 0, '-0', '1999-12-31',
        '1969-07-20 20:17+00', '12:00:00.5', -7, -1, 'ab', 'bob', 'Ärne', 'Zoe', '10.0.0.0/8',
        NULL, 'null', 'glad'),
    (4, 'di', 2, 2, '', 'İpek', NULL, -7, 0, -9.99, 0, '1000-01-01',
        NULL, NULL, -7, NULL, '', 'Cy', '', NULL, '9.0.0.1', NULL, NULL, NULL),
    (5, 'eve', NULL, 3, 'Ann@x.example', '7', 'é', 4, NULL, 1.5, 'Infinity', NULL,
        NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL)"""


def create_tables(db, app):
    def columns(kinds):
        return ", ".join(f"{name} {kind}" for name, (kind, _) in kinds.items())

    first = "id int PRIMARY KEY DEFAULT nextval('ids'), name text"
    db.conn.execute(
        f"""CREATE TABLE {app}_team ({first});
        INSERT INTO {app}_team VALUES (1, 'red'), (2, 'blue'), (3, 'empty');
        CREATE TABLE {app}_person ({first}, team_id int, boss_id int, {columns(USUAL | ONLY_PLAIN)},
            UNIQUE (email), UNIQUE (team_id, code));
        INSERT INTO {app}_person VALUES {PEOPLE};
        INSERT INTO {app}_person VALUES (7, 'nobody', 2, 1)"""
    )
    for schema, count in TENANTS.items():
        db.conn.execute(
            f"""CREATE TABLE {schema}.{app}_card ({first}, {columns(CARD)}, UNIQUE (number));
            INSERT INTO {schema}.{app}_card
            SELECT n, '', '{schema} ' || n, n FROM generate_series(1, {count}) n"""
        )


def encrypt(db, table, column):
    db.conn.execute(
        f"""ALTER TABLE {table} DROP CONSTRAINT IF EXISTS {table.split(".")[1]}_{column}_key,
        ALTER {column} TYPE bytea
        USING pgp_sym_encrypt({column}::text, '{PASSPHRASE}', 's2k-count=1024')"""
    )


def listed_columns(db, form):
    """Those of the app of this name, whose columns are given that legacy form."""
    tables = {f"public.{form}_person": USUAL | ONLY_PLAIN}
    tables |= {f"{schema}.{form}_card": CARD for schema in TENANTS}
    for table, columns in tables.items():
        for name, (_, lookup) in columns.items():
            column = {"table": table, "column": name, "key": f"{form}_{name}", "lookup": lookup}
            if form == "pgp" and name not in ONLY_PLAIN:
                encrypt(db, table, name)
            else:
                column |= {"legacy.form": "plain", "legacy.secret": None}
            yield column | {"unique": UNIQUE.get(name)}


def calls():
    """Each call, the error that it raises on Django's fields, and where and how it is refused."""
    for line in (HERE / "django_calls.txt").read_text().splitlines():
        if heading := re.fullmatch(r"\[([\w ]*)\] ?(.*)", line):
            where, words = set(heading[1].split()), heading[2]
        elif line and not line.startswith("#"):
            call, _, error = line.partition(" -> ")
            yield call, error or None, where, words


def differences(app, expected, mode, phase):
    for form, (call, _, where, words) in itertools.product(FORMS, calls()):
        found, wanted = app.outcome(form, call), expected[call]
        if words and where <= {mode, form, str(phase)}:
            if words not in found.get("refusal", ""):
                yield f"{form} {phase}: {call}\n  is not refused with {words!r}: {found}"
        elif found | {"message": ""} != wanted | {"message": ""}:
            parts = (str(each).split(", ") for each in (wanted, found))
            yield f"{form} {phase}: {call}\n  {' '.join(difflib.unified_diff(*parts, lineterm=''))}"


def by_index(app, form, rows, may_scan):
    """How many rows the search finds, and with how many statements."""
    found, sent, plan = app.outcome(form, f"plan({rows}, {may_scan})")["result"]
    assert re.search(r"Scan (using|on) aegis_\w+_lookup", plan), plan
    assert "Seq Scan" not in plan, plan
    return len(found), int(sent)


def check_plans(app, form, mode, phase):
    # Before the drop, application mode first asks for the rows that have no tag.
    statements = 2 if (mode, phase) == ("application", 4) else 1
    for search in ("number__in=[f'north {n}' for n in range(1000)]", "serial__in=range(1000)"):
        # The planner sees the tags of application mode, and rightly scans a table this small.
        assert by_index(app, form, f"cards.filter({search})", mode == "trigger") == (
            999,
            statements,
        )
    for search in ("nick__iexact='BOB'", "word='Ärne'", "word__in=['Ärne', 'zoe']"):
        assert by_index(app, form, f"rows.filter({search})", may_scan=False)[0] == 1


@pytest.mark.slow
@pytest.mark.timeout(360)
@pytest.mark.parametrize("mode", ["trigger", "application"])
def test_each_call_gives_what_it_gives_on_ordinary_fields(project, start_version, mode):
    db = project.db
    db.conn.execute(SHARED)
    for name in (*FORMS, "twin"):
        create_tables(db, name)
        (project.folder / name).mkdir()
    project.write(*(each for form in FORMS for each in listed_columns(db, form)), dual_write=mode)
    app = start_version(copy_project("django_twins", project.folder))
    expected = {call: app.outcome("twin", call) for call, *_ in calls()}
    for call, error, *_ in calls():
        assert expected[call].get("error") == error, f"{call}\n{expected[call]}"
    for phase in (3, 4, 5):
        project.to(phase)
        if (mode, phase) == ("application", 4):
            time.sleep(FRESH)  # until the application has read the flags
        wrong = list(differences(app, expected, mode, phase))
        assert not wrong, "\n".join(wrong)
        if phase > 3:
            db.conn.execute("ANALYZE")
            for form in FORMS:
                check_plans(app, form, mode, phase)


def test_the_manual_names_each_refusal():
    manual = (HERE.parents[1] / "docs/django.md").read_text()
    assert not {words for *_, words in calls() if words not in manual}


@pytest.mark.parametrize("second", [{"key": "other"}, None])
def test_tenants_that_do_not_move_alike_are_refused(project, second):
    north, south = ({"table": f"{schema}.player"} for schema in TENANTS)
    project.write(south, name="south", dual_write="application")
    project.playbook.rename(project.folder / "south.toml")
    tenants = [north, south | second] if second else [north]
    project.write(*tenants, dual_write="application")
    paths = [str(project.playbook)] + [str(project.folder / "south.toml")] * (not second)
    with_django(
        project,
        f"""
import pytest
settings.AEGIS_PLAYBOOKS = {paths}
class Player(models.Model):
    pii = AegisTextField(key="pii")
    class Meta:
        app_label, db_table = "game", "player"

with pytest.raises(Exception, match="in several schemas, in different ways"):
    Player.objects.first()
""",
    )


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["trigger", "application"])
def test_iexact_tries_only_letters_of_the_databases_encoding(make_db, make_project, mode):
    project = make_project(make_db(encoding="LATIN1"))
    project.db.conn.execute(
        """CREATE TABLE player (id int PRIMARY KEY, pii text COLLATE "und-x-icu");
        INSERT INTO player VALUES (1, 'Weiß'), (2, 'weiss'), (3, 'weis')"""
    )
    column = {"legacy.form": "plain", "legacy.secret": None, "lookup": "caseless"}
    project.write(column, dual_write=mode).to(4)
    with_django(
        project,
        f"""
settings.AEGIS_PLAYBOOKS = [{str(project.playbook)!r}]
class Player(models.Model):
    pii = AegisTextField(key="pii")
    class Meta:
        app_label, db_table = "game", "player"

assert {{it.id for it in Player.objects.filter(pii__iexact="weiss")}} == {{1, 2}}
""",
    )
