"""The command line's contract: exit codes, questions, dry runs and refusals before any change."""

import pytest

from aegis_migrate import __version__
from aegis_migrate.database.connection import Database
from aegis_migrate.keys.keyring import Keyring
from aegis_migrate.sandbox.server import free_port
from support.ledger import PASSPHRASE
from support.project import create_player, legacy_plaintext

FIELDS = {
    "phase",
    "reads",
    "rows_done",
    "rows_total",
    "rows_rejected",
    "rows_per_second",
    "eta_seconds",
}


def wrong_passphrase(project):
    project.env["PII_PASSPHRASE"] = "a-wrong-passphrase"


def wrong_root_key(project):
    (project.folder / "root.key").write_text("ab" * 32)


def missing_table(project):
    project.write({"table": "public.playr"})


def missing_column(project):
    project.write({"column": "pi"})


def unreachable_server(project):
    project.env["AEGIS_MIGRATE_DSN"] = f"host=127.0.0.1 port={free_port()} password=a-password"


def broken_dsn(project):
    project.env["AEGIS_MIGRATE_DSN"] = "password=a-password and more"


def unset_passphrase(project):
    del project.env["PII_PASSPHRASE"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mistake", "code", "message"),
    [
        (wrong_passphrase, 3, "passphrase is probably wrong"),
        (wrong_root_key, 3, "root key"),
        (missing_table, 2, "Did you mean public.player?"),
        (missing_column, 2, "Did you mean pii?"),
        (unreachable_server, 1, "Can't connect"),
        (broken_dsn, 2, "connection string is not valid"),
        (unset_passphrase, 2, "PII_PASSPHRASE is not set"),
    ],
)
def test_a_mistake_gets_one_message_before_anything_changes(player, mistake, code, message):
    before = player.dump()
    mistake(player)
    text = player.run("run", "--yes", expect=code).text
    assert message in text
    assert text.count("Error:") == 1
    assert "a-wrong-passphrase" not in text
    assert "a-password" not in text
    assert player.dump() == before


@pytest.mark.parametrize("mistake", [wrong_passphrase, wrong_root_key])
def test_a_secret_that_turns_wrong_mid_way_changes_nothing(player, mistake):
    player.to(2)
    before = player.dump()
    mistake(player)
    player.run("backfill", expect=3)
    assert player.dump() == before


@pytest.mark.slow
def test_phases_keep_their_order_and_can_be_repeated(player):
    commands = [["add-columns"], ["dual-write"], ["backfill"], ["flip"], ["drop", "--yes"]]
    for phase, command in enumerate(commands, start=1):
        for later in commands[phase:]:
            assert f"Run `aegis-migrate {command[0]}` first" in player.run(*later, expect=3).text
        assert "Next: aegis-migrate" in player.run(*command).out
        assert "Already done" in player.run(*command).out
        status = player.status()
        assert status.keys() >= FIELDS
        assert (status["phase"], status["reads"]) == (phase, "aegis" if phase >= 4 else "legacy")
        assert status["rows_done"] == status["rows_total"] == (50 if phase >= 3 else 0)


def test_run_stops_after_a_verified_back_fill(player):
    assert "All 50 rows agree" in player.run("run", "--yes").out
    assert player.status()["phase"] == 3


@pytest.mark.parametrize("start", [3, 5])
def test_one_rollback_goes_from_anywhere_to_untouched_and_the_keys_stay(player, start):
    before = player.schema()
    player.to(start)
    key = player.db.one("SELECT wrapped FROM aegis.keys WHERE name = 'pii'")
    player.back_to(0)
    assert player.schema() == before
    assert legacy_plaintext(player.db, 9) == "secret 9"
    assert "Nothing to roll back" in player.run("rollback", "--yes").out
    player.to(4)
    assert player.db.one("SELECT wrapped FROM aegis.keys WHERE name = 'pii'") == key


def test_another_host_needs_only_the_root_key_and_a_rollback_not_even_that(player):
    player.to(2)
    unset_passphrase(player)
    player.to(4)
    (player.folder / "root.key").unlink()
    player.back_to(0)


def test_what_can_destroy_asks_first(player):
    assert "--yes" in player.run("run", expect=2).text
    player.run("run", "--to", 4, stdin="n\n", expect=1)
    assert player.status()["phase"] == 0
    player.run("run", "--to", 4, stdin="y\n")
    player.run("rollback", stdin="\n", expect=1)
    player.run("drop", stdin="y\n", expect=1)
    assert player.status()["phase"] == 4
    player.run("drop", stdin="player-pii\n")


@pytest.mark.slow
def test_dry_runs_change_nothing_and_print_what_then_runs(player):
    for command in (["run", "--to", 5], ["rollback", "--to", 0]):
        before = player.dump()
        printed = player.run(*command, "--dry-run").out
        assert player.dump() == before
        known = len(player.run("history", "--json").json)
        player.run(*command, "--yes")
        scripts = [
            each["sql"] for each in player.run("history", "--json").json[known:] if each["sql"]
        ]
        assert len(scripts) >= 5
        assert all(script in printed for script in scripts)


def test_an_edited_playbook_may_change_tuning_and_roles_but_not_the_columns(player):
    db = player.db
    first, second = db.create_role(), db.create_role()
    player.write({"roles": [first]}).to(1)
    for edit in ({"key": "other"}, {"new_column": "x"}, {"legacy.options": "cipher-algo=aes256"}):
        assert "no longer fits" in player.write(edit).run("dual-write", expect=3).text
    assert "belongs to the migration" in player.write(name="other").run("status", expect=3).text
    player.write({"roles": [second]}, backfill={"batch_rows": 7}).to(3)
    assert db.one("SELECT roles FROM aegis.keys WHERE name = 'pii'") == [second]


@pytest.mark.slow
@pytest.mark.parametrize("phase", [2, 5])
def test_a_table_that_is_gone_can_be_rolled_back_only_on_purpose(player, phase):
    player.to(phase)
    player.db.conn.execute("DROP TABLE player CASCADE")
    assert player.refusal("rollback", "--to", 0, "--yes") == {"drift"}
    player.run("rollback", "--to", 0, "--yes", "--override", "drift", "--reason", "table retired")
    create_player(player.db)
    player.to(3)


def test_a_newer_state_is_refused(player):
    player.to(1)
    player.db.conn.execute("UPDATE aegis_migrate.version SET version = 99")
    assert "Upgrade aegis-migrate" in player.run("status", expect=3).text


@pytest.mark.slow
def test_a_roles_strict_defaults_do_not_reach_our_sessions(player):
    player.db.conn.execute(
        f"""ALTER DATABASE {player.db.name} SET default_transaction_isolation = serializable;
        ALTER DATABASE {player.db.name} SET statement_timeout = '2s';
        ALTER DATABASE {player.db.name} SET search_path = '';
        ALTER DATABASE {player.db.name} SET standard_conforming_strings = off"""
    )
    player.to(5)
    player.back_to(0)
    assert legacy_plaintext(player.db, 1) == "secret 1"


def test_version(project):
    assert project.run("--version").out == f"aegis-migrate {__version__}\n"


def test_no_secret_reaches_the_log_a_dump_or_the_output(make_server, make_db, make_project):
    server = make_server()
    project = make_project(db := make_db(server=server))
    create_player(db)
    db.conn.execute(  # these go to pgcrypto, not to the native opener
        "UPDATE player SET pii = pgp_sym_encrypt('secret ' || id, %s, %s) WHERE id < 9",
        (PASSPHRASE, "cipher-algo=3des"),
    )
    db.conn.execute("INSERT INTO player VALUES (99, 'stray', 'secret in the clear')")
    for setting in (
        "log_statement = 'all'",
        "log_min_duration_statement = 0",
        "log_parameter_max_length_on_error = -1",
    ):
        db.conn.execute(f"ALTER DATABASE {db.name} SET {setting}")
    said = project.run("run", "--yes", expect=3).text + project.run("rejects").text
    said += project.run("rejects", "keep", "--yes").text + project.to(5).text
    dump = project.dump()
    said += project.back_to(4).text + project.run("history", "--sql").text
    assert db.one("SELECT pii FROM player WHERE id = 99") == b"secret in the clear"
    log = server.log_path.read_text()
    assert "write_batch" in log
    for secret in (
        PASSPHRASE.encode(),
        server.root_key,
        data_key(db),
        b"secret 1",
        b"secret in the",
    ):
        for text in (log, dump, said):
            assert secret.hex() not in text
            assert secret.decode("latin-1") not in text


def data_key(db):
    with Database(db.dsn) as connection:
        return Keyring([db.server.root_key]).refresh(connection).newest("pii").secret
