"""The one rule for findings, `accept`, and the checks that keep a verdict true."""

import ast
import re
import tomllib
from pathlib import Path

import pytest

import aegis_migrate
from aegis_migrate.checks import server
from aegis_migrate.checks.finding import Finding, enforce, judged
from aegis_migrate.errors import GateError
from aegis_migrate.finding_kinds import KINDS, RISKS, Harm
from aegis_migrate.playbook import parse
from schemas.helpers import follow_remedies
from support.ledger import PASSPHRASE
from support.project import create_player

PACKAGE = Path(aegis_migrate.__file__).parent
ROOT = Path(__file__).parents[2]
UNIQUE = {"lookup": "exact", "unique": True}


def found(project, name):
    report = project.run("plan", "--json", expect=None).json
    return [each for each in report["findings"] if each["name"] == name]


def offered(text):
    """What a remedy says to put in `accept`."""
    return tomllib.loads(re.search(r"accept = \[.*\](?= at the top)", text)[0])["accept"]


def stops(name, playbook):
    try:
        enforce(judged([Finding.of(name, "it", "It is so.")], playbook), 5)
    except GateError:
        return True
    return False


def test_only_cost_and_inconvenience_pass_unless_they_are_accepted(project):
    project.always_accepted = []
    plain = parse.load(project.write().playbook)
    lenient = parse.load(project.write(accept=[f"{name}:it" for name in RISKS]).playbook)
    elsewhere = parse.load(project.write(accept=[f"{name}:other" for name in RISKS]).playbook)
    for name, kind in KINDS.items():
        is_harmful = kind.harm not in (Harm.COST, Harm.NONE)
        assert is_harmful or not kind.can_accept, name
        assert stops(name, plain) == stops(name, elsewhere) == is_harmful, name
        assert stops(name, lenient) == (is_harmful and not kind.can_accept), name


def test_every_finding_has_a_kind_and_no_check_chooses_a_severity():
    named, texts = set(), set()
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "finding_kinds.py"}:
        if "Finding" not in (source := path.read_text()):
            continue
        is_check = path.parent.name != "reports" and path.name != "finding.py"
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Constant):
                texts.add(node.value)
            elif isinstance(node, ast.Call) and ast.unparse(node.func) == "Finding.of":
                name = node.args[0]
                options = (name.body, name.orelse) if isinstance(name, ast.IfExp) else (name,)
                named |= {each.value for each in options if isinstance(each, ast.Constant)}
            elif isinstance(node, ast.Call) and is_check:
                assert ast.unparse(node.func) != "Finding", path
                assert "severity" not in [each.arg for each in node.keywords], path
    assert named - KINDS.keys() == set()
    assert KINDS.keys() - texts == set(), "no check makes these"


def test_the_manual_lists_exactly_the_risks():
    section = (ROOT / "docs/playbook.md").read_text().split("## Risks")[1].split("\n## ")[0]
    assert sorted(re.findall(r"(?m)^\| `(.+?)` \|", section)) == sorted(RISKS)


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ("open-roles:anon", "Did you mean `open-role`?"),
        ("open-role:", '"name:object"'),
        ("drift", "can't be accepted"),
        ("drift:public.player", "can't be accepted"),
    ],
)
def test_a_wrong_entry_of_accept_is_explained(project, entry, said):
    assert said in project.write(accept=[entry]).run("plan", expect=2).err


def test_one_object_is_accepted_by_following_the_remedy(project):
    db, tables = project.db, ["player", '"odd: ""one"" \\"']
    for table in tables:
        create_player(db, 20, table=table)
        db.conn.execute(f"UPDATE {table} SET pii = pgp_sym_encrypt('yes', '{PASSPHRASE}')")
    columns = [{"table": table, "lookup": "exact"} for table in tables]
    said = project.write(*columns).run("add-columns", expect=3).err
    assert said.count("Take `lookup` out") == 1
    first, second = offered(said)
    assert first == "few-values:public.player.pii"
    said = project.write(*columns, accept=[first]).run("add-columns", expect=3).err
    assert offered(said) == [second]
    project.write(*columns, accept=[first, second]).run("add-columns")


@pytest.mark.parametrize("mode", ["trigger", "application"])
def test_a_newer_postgresql_than_was_tested_is_a_risk(project, monkeypatch, mode):
    create_player(project.db, 1)
    assert found(project.write(dual_write=mode), "untested-version") == []
    monkeypatch.setattr(server, "NEWEST_VERSION", server.OLDEST_VERSION - 1)
    accept = offered(project.run("plan", expect=3).out)
    assert offered(project.run("doctor", expect=3).out) == accept
    project.write(dual_write=mode, accept=accept).run("plan")


def test_unique_lists_only_columns_that_an_index_can_compare(project):
    db = project.db
    create_player(db, 2)
    db.conn.execute("CREATE DOMAIN document AS json; CREATE TYPE pair AS (a int, b xml)")
    refused = ["json", "xml", "point", "xid", "json[]", "document", "pair"]
    if db.conn.info.server_version >= 180000:
        refused.append("int GENERATED ALWAYS AS (1) VIRTUAL")
    types = {f"c{n}": kind for n, kind in enumerate([*refused, "jsonb", "varchar(3)", "int[]"])}
    for name, kind in types.items():
        db.conn.execute(f"ALTER TABLE player ADD {name} {kind}")
    findings = found(project.write(UNIQUE | {"unique": list(types)}), "unique-columns")
    names = [re.search(r"column (c\d+)", each["message"])[1] for each in findings]
    assert [types[name] for name in names if findings[0]["blocks"] == 1] == refused
    project.write(UNIQUE | {"unique": list(types)[-3:]}).to(3)


def test_a_unique_on_random_bytes_is_said_to_enforce_nothing_and_can_be_dropped(project):
    db = project.db
    create_player(db, 2)
    db.conn.execute(
        f"""ALTER TABLE player ADD CONSTRAINT bare UNIQUE (pii), ADD UNIQUE (id, pii);
        CREATE UNIQUE INDEX hashed ON player (md5(pii));
        CREATE UNIQUE INDEX opened ON player (pgp_sym_decrypt(pii, '{PASSPHRASE}'));
        CREATE UNIQUE INDEX filtered ON player (id) WHERE pii IS NOT NULL"""
    )
    idle = [each for each in found(project, "dependent") if "enforces nothing" in each["remedy"]]
    for each in idle:
        assert "unique = " not in each["remedy"]
        follow_remedies(db, each["remedy"])
    left = [name for each in found(project, "dependent") for name in each["objects"]]
    assert (len(idle), sorted(left)) == (3, ["public.filtered", "public.opened"])


def test_a_writer_that_could_test_guesses_blocks_a_lookup(project):
    db = project.db
    create_player(db, 2)
    app, intake, reader = (db.create_role() for _ in range(3))
    db.conn.execute(f"""GRANT ALL ON player TO {app}; GRANT INSERT ON player TO {intake};
        GRANT SELECT ON player TO {reader}""")
    column = UNIQUE | {"roles": [app]}
    assert found(project.write(column), "lookup-by-writing") == []  # it needs the passphrase
    (finding,) = found(project.write(column | {"legacy.unencrypted": "any"}), "lookup-by-writing")
    assert (finding["objects"], finding["blocks"]) == ([f"{intake} on public.player.pii"], 1)
    db.conn.execute(f"REVOKE INSERT, UPDATE ON player FROM {intake}")
    assert found(project, "lookup-by-writing") == []
