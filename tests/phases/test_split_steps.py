"""A step that takes several transactions can be cut short after any of them."""

from contextlib import suppress

import psycopg
import pytest

from aegis_migrate.errors import AegisMigrateError
from aegis_migrate.locking import ddl, footprint
from aegis_migrate.migration import proof
from aegis_migrate.schema import facts
from support.ledger import PASSPHRASE
from support.project import legacy_plaintext

COLUMNS = ("pii", "email")
ENCRYPT = f"pgp_sym_encrypt(%s, '{PASSPHRASE}', 's2k-count=1024')"
DROP, REHEARSE = ["drop", "--yes"], ["drop", "--rehearse", "--yes"]
HAS_MARKERS = f"SELECT notes ? '{facts.HAS_MARKERS.key}' FROM aegis_migrate.migrations"


def back_to(phase):
    return ["rollback", "--to", phase, "--yes"]


@pytest.fixture(params=["trigger", "application"])
def split(request, project, monkeypatch):
    """A project in which each part of a step is a transaction of its own."""
    monkeypatch.setattr(footprint, "RELATIONS_PER_TRANSACTION", 1)
    monkeypatch.setattr(proof, "APPLICATION_GRACE_SECONDS", 0.01)
    project.db.conn.execute(
        """CREATE TABLE player (id int, note text, pii bytea NOT NULL, email bytea NOT NULL)
            PARTITION BY HASH (id);
        CREATE TABLE even PARTITION OF player FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE odd PARTITION OF player FOR VALUES WITH (MODULUS 2, REMAINDER 1);
        COMMENT ON COLUMN player.email IS 'where to write'"""
    )
    for n in range(4):
        insert = f"INSERT INTO player VALUES (%s, '', {ENCRYPT}, {ENCRYPT})"
        project.db.conn.execute(insert, (n, f"pii {n}", f"email {n}"))
    project.mode = request.param
    return project.write(*({"column": name} for name in COLUMNS), dual_write=request.param)


def cut_short(project, command, after=1):
    """Ends the command once so many transactions have left a step unfinished. False if none did."""
    run, seen = ddl.run, []

    def run_and_end(db, playbook, transaction):
        run(db, playbook, transaction)
        seen.append(db.value("SELECT notes -> 'unfinished' FROM aegis_migrate.migrations"))
        if seen[-1] and sum(map(bool, seen)) == after:
            raise SystemExit(137)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ddl, "run", run_and_end)
        result = project.run(*command, expect=None)
    assert result.code in (0, 137), result.text
    return result.code == 137


def shape(project):
    """The table's columns and what hangs on them, in whichever order they lie."""
    return project.db.conn.execute(
        """SELECT attrelid::regclass::text, attname, attnotnull, col_description(attrelid, attnum)
        FROM pg_attribute WHERE attnum > 0 AND NOT attisdropped
          AND attrelid IN (SELECT relid FROM pg_partition_tree('player'))
        UNION ALL SELECT tgrelid::regclass::text, tgname, NULL, NULL FROM pg_trigger
        WHERE tgrelid IN (SELECT relid FROM pg_partition_tree('player'))
        UNION ALL SELECT conrelid::regclass::text, conname, NULL, NULL FROM pg_constraint
        WHERE contype = 'c' AND connamespace = 'public'::regnamespace ORDER BY 1, 2"""
    ).fetchall()


def assert_legacy_is_whole(project):
    for name in COLUMNS:
        right = f"SELECT count(*) FROM player WHERE pgp_sym_decrypt({name}, %s) = %s || id"
        assert project.db.one(right, (PASSPHRASE, f"{name} ")) == 4


@pytest.mark.slow
def test_each_step_is_resumed_after_each_of_its_transactions(split):
    before = shape(split)
    commands = [["add-columns"], ["dual-write"], ["run", "--to", 4, "--yes"]]
    commands += [REHEARSE, back_to(4)] if split.mode == "trigger" else []
    for command in [*commands, DROP, back_to(4), back_to(1), back_to(0)]:
        cuts = 0
        while cut_short(split, command):
            cuts += 1
            assert "partly done" in split.run("status").text
            split.db.conn.execute("UPDATE player SET note = note || '.'")
            if split.mode == "trigger" and split.status()["phase"] >= 2:
                right = "p.pii_plain = 'pii ' || id AND p.email_plain = 'email ' || id"
                assert split.db.one(f"SELECT count(*) FROM player p WHERE {right}") == 4
        assert cuts or command[0] == "run"
    assert_legacy_is_whole(split)
    assert shape(split) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "command", "after"),
    [(0, ["add-columns"], 2), (1, ["dual-write"], 2), (4, DROP, 1), (4, DROP, 4)],
)
def test_a_step_that_was_cut_short_is_rolled_back(split, start, command, after):
    before = shape(split)
    if start:
        split.to(start)
    if command == DROP and split.mode == "trigger":
        after = 1
        split.run(*REHEARSE)
    assert cut_short(split, command, after)
    blocked = split.run("plan", "--json", expect=3).json
    assert [each["name"] for each in blocked["findings"]] == ["unfinished-step"]
    assert cut_short(split, back_to(0))
    split.back_to(0)
    assert_legacy_is_whole(split)
    assert shape(split) == before


@pytest.mark.slow
def test_the_rollback_of_half_a_drop_is_resumed_after_each_of_its_transactions(split):
    before = shape(split)
    split.to(4)
    while not split.db.one(HAS_MARKERS):
        assert cut_short(split, DROP)
    while cut_short(split, back_to(4)):
        pass
    split.back_to(0)
    assert_legacy_is_whole(split)
    assert shape(split) == before


@pytest.mark.slow
@pytest.mark.parametrize(("start", "to", "after"), [(2, 1, 2), (1, 0, 2), (5, 4, 1)])
def test_a_rollback_that_was_cut_short_can_be_given_up(split, start, to, after):
    split.to(start)
    assert cut_short(split, back_to(to), after)
    split.to(5)
    assert split.db.one("SELECT count(*) FROM player WHERE email_aegis IS NOT NULL") == 4
    assert ("player", "email_aegis", True, "where to write") in shape(split)
    split.back_to(0)
    assert_legacy_is_whole(split)


@pytest.mark.slow
def test_other_work_is_refused_until_the_step_is_finished(split):
    split.to(4)
    assert cut_short(split, DROP)
    for command in (["verify"], ["doctor", "--repair"]):
        assert split.refusal(*command) == {"unfinished-step"}
    assert split.status()["next_command"] == "aegis-migrate drop"
    split.run(*DROP)
    split.run("verify")


@pytest.mark.slow
def test_a_failure_between_transactions_keeps_the_proof(split, monkeypatch):
    """Withdrawing it would put a migration that has lost a column back in phase 4."""
    split.to(4)
    run = ddl.run

    def fail_once_begun(db, playbook, transaction):
        if db.value("SELECT notes -> 'unfinished' FROM aegis_migrate.migrations"):
            monkeypatch.setattr(ddl, "run", run)
            raise AegisMigrateError("The disk is full.")
        run(db, playbook, transaction)

    monkeypatch.setattr(ddl, "run", fail_once_begun)
    split.run(*DROP, expect=1)
    assert "partly done" in split.run("status").text


@pytest.mark.parametrize(("start", "to"), [(5, 4), (2, 1), (1, 0)])
def test_no_write_is_swallowed_between_two_transactions(split, start, to):
    """A write to a column that the step is adding or removing either fails or is kept."""
    split.to(start)
    seal = "aegis_encrypt(%s, 'pii')" if split.mode == "trigger" else "%s::bytea"
    column, value = ("pii", ENCRYPT) if start == 5 else ("pii_aegis", seal)
    kept = "pii 1"
    while cut_short(split, back_to(to)):
        with suppress(psycopg.errors.UndefinedColumn, psycopg.errors.ObjectNotInPrerequisiteState):
            split.db.conn.execute(
                f"UPDATE player SET {column} = {value} WHERE id = 1", (f"{kept}.",)
            )
            kept += "."
    assert legacy_plaintext(split.db, 1) == kept
