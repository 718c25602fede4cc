"""`plan`: its content, its exit code, and that it leaves no trace."""

import re

import pytest

from aegis_migrate.locking import advisory
from support import ballast, wait_until
from support.ledger import PASSPHRASE
from support.project import create_player


def plan(project, *options, expect=0):
    return project.run("plan", "--json", *options, expect=expect).json


def blocking(report):
    return {each["name"]: each for each in report["findings"] if each["blocks"]}


def test_it_changes_nothing_and_shows_what_is_left_in_every_phase(project):
    create_player(project.db)
    for phase in range(6):
        if phase:
            project.to(phase)
        before = project.dump()
        report, text = plan(project), project.run("plan").text
        assert project.dump() == before
        assert PASSPHRASE not in text + str(report)
        assert [each["phase"] for each in report["phases"]] == list(range(phase + 1, 6))
        left = [table["rows_to_convert"] for table in report["estimates"]["tables"]]
        assert left == ([50] if phase < 3 else [0] if phase < 5 else [])
    assert report["next"] is None
    assert "Every phase is done" in text


def test_the_sql_is_the_dry_runs_and_the_verdict_comes_first(project):
    create_player(project.db)
    phases = plan(project)["phases"]
    script = "\n".join(line for phase in phases for line in phase["sql"])
    assert script == project.run("run", "--to", 5, "--dry-run").out.strip()
    locking = ["ACCESS EXCLUSIVE on public.player" in " ".join(each["locks"]) for each in phases]
    assert locking == [True, True, False, False, True]
    text = project.run("plan", "--sql").out
    assert text.index("== Phases") < text.index("DROP COLUMN")
    assert text.splitlines()[0] == "Ready. Next: aegis-migrate add-columns"


def test_it_works_before_there_is_a_root_key(project):
    create_player(project.db)
    (project.folder / "root.key").unlink()
    report = plan(project, expect=3)
    assert [each["name"] for each in report["findings"] if each["blocks"]] == ["root-key"]
    assert "keys init" in blocking(report)["root-key"]["remedy"]
    assert len(report["phases"]) == 5
    assert report["estimates"]["tables"][0]["backfill_seconds"] > 0


@pytest.mark.parametrize("content", [None, "ab" * 32])
def test_a_lost_or_wrong_root_key_is_not_answered_with_a_new_one(project, content):
    create_player(project.db, 5)
    project.to(2)
    key = project.folder / "root.key"
    key.write_text(content) if content else key.unlink()
    report = plan(project, expect=3)
    (finding,) = (each for each in report["findings"] if each["blocks"])
    assert project.db.one("SELECT root_fingerprint FROM aegis.keys") in finding["remedy"]
    assert "keys init" not in finding["remedy"]
    assert (finding["blocks"], len(report["phases"])) == (3, 3)


def test_a_risk_blocks_until_it_is_accepted(project):
    create_player(project.db, 5)
    project.db.conn.execute("CREATE PUBLICATION feed FOR TABLE player")
    assert 'accept = ["publication:' in blocking(plan(project, expect=3))["publication"]["remedy"]
    project.write(accept=["publication"])
    assert "1 accepted risk" in project.run("plan").out


def test_a_finding_names_the_phase_that_it_blocks(project):
    create_player(project.db, 5)
    project.db.conn.execute("CREATE VIEW report AS SELECT pii FROM player")
    text = project.run("plan", expect=3).out
    assert "BLOCKER dependent, blocks phase 5 (drop)" in text
    assert "The phases before it can go ahead" in text


def test_a_wrong_passphrase_or_a_lost_table_still_gets_a_report(project):
    create_player(project.db, 5)
    project.env["PII_PASSPHRASE"] = "not it"
    text = project.run("plan", expect=3).out
    assert "RISK unreadable-sample" in text
    assert "unknown until the sample decrypts" in text
    project.env["PII_PASSPHRASE"] = PASSPHRASE
    project.to(1)
    project.db.conn.execute("ALTER TABLE player RENAME TO gone")
    assert "BLOCKER drift" in project.run("plan", expect=3).out


def test_its_grants_are_all_that_an_owner_needs(project):
    db, owner = project.db, project.db.create_role()
    create_player(db, 5)
    db.conn.execute(f"ALTER TABLE player OWNER TO {owner}; CREATE EXTENSION pg_aegis")
    project.env["AEGIS_MIGRATE_DSN"] = db.dsn_as(owner)
    grants = plan(project, expect=3)["grants"]
    assert grants[0] in project.run("plan", expect=3).out.split("== Missing privileges")[1]
    db.conn.execute("\n".join(grants))
    assert plan(project)["access"]["keys"][0]["granted"] == [owner]
    project.to(2)


def test_who_gains_plaintext(project):
    db = project.db
    create_player(db, 5)
    app, member, indirect, other = (db.create_role(name) for name in "abcd")
    db.conn.execute(f"ALTER ROLE {indirect} NOINHERIT; GRANT {app} TO {member}")
    db.conn.execute(f"GRANT {member} TO {indirect}")
    access = plan(project.write({"roles": [app]}))["access"]
    assert (access["keys"][0]["granted"], access["keys"][0]["members"]) == (
        [app],
        [member, indirect],
    )
    assert db.one("SELECT current_user") in access["superusers"]
    assert "a superuser reads everything" in access["statement"]
    project.to(1)
    assert plan(project.write({"roles": [other]}))["access"]["keys"][0]["granted"] == [other]


@pytest.mark.slow
def test_the_estimates_are_near_what_happens(project):
    db = project.db
    create_player(db, 12_000, options="s2k-mode=1")
    db.conn.execute("UPDATE player SET pii = NULL WHERE id % 4 = 0")
    db.conn.execute("VACUUM FULL player")
    (table,) = plan(project)["estimates"]["tables"]
    assert (table["rows"], table["rows_to_convert"], table["is_counted"]) == (12_000, 9000, True)
    size = "SELECT pg_total_relation_size('player')"
    before, start = db.one(size), db.one("SELECT pg_current_wal_insert_lsn()")
    project.to(3)
    wal = db.one("SELECT (pg_current_wal_insert_lsn() - %s)::float8", [start])
    assert 0.5 < (db.one(size) - before) / table["growth_bytes_without_vacuum"] < 1.5
    assert 0.4 < wal / table["wal_bytes"] < 2
    sealed = db.one("SELECT sum(octet_length(pii_aegis)) FROM player")
    assert table["new_column_bytes"] == pytest.approx(sealed, rel=0.1)


@pytest.mark.slow
def test_frequent_checkpoints_raise_the_wal_estimate(make_server, make_db, make_project):
    def wal(max_wal_size):
        settings = {"min_wal_size": "32MB", "max_wal_size": max_wal_size, "full_page_writes": "on"}
        project = make_project(make_db(server=make_server(settings=settings)))
        create_player(project.db, 0)
        ballast.add(project.db, 100_000, "s2k-mode=1")
        project.db.conn.execute("CREATE INDEX ON player (md5(id::text)); ANALYZE player")
        return plan(project)["estimates"]["tables"][0]

    small, large = wal("32MB"), wal("64GB")
    assert 1.5 < small["wal_bytes_in_batches"] / large["wal_bytes_in_batches"] < 4
    assert small["larger_max_wal_size"] == 128 * 2**20
    assert large["wal_bytes"] <= small["wal_bytes_with_larger_max_wal_size"] < small["wal_bytes"]
    assert small["wal_bytes_with_compression"] < small["wal_bytes"]


def test_a_large_table_is_sampled_and_a_rate_limit_counts(project):
    db = project.db
    create_player(db, 1)
    db.conn.execute("""ALTER TABLE player SET (fillfactor = 10);
        INSERT INTO player SELECT n, note, pii FROM player, generate_series(2, 20000) n""")
    project.write(backfill={"max_rows_per_second": 2})
    (table,) = plan(project)["estimates"]["tables"]
    assert not table["is_counted"]
    assert table["rows"] == pytest.approx(20_000, rel=0.2)
    assert table["backfill_seconds"] == table["rows_to_convert"] / 2


def test_23_columns_with_the_usual_findings_fit_80_lines_with_the_verdict_first(project):
    db, columns = project.db, []
    app, group = db.create_role(), db.create_role()
    pgp = f"pgp_sym_encrypt('value ' || n, '{PASSPHRASE}', 's2k-mode=1')"
    forms = {
        "email": {"lookup": "caseless", "unique": True},
        "phone": {},
        "token": {"legacy.form": "raw"},
        "born": {"legacy.form": "plain", "legacy.secret": None},
    }
    for table in (f"crm.t{n}" for n in range(6)):
        db.conn.execute(
            f"""CREATE SCHEMA IF NOT EXISTS crm;
            CREATE TABLE {table} AS SELECT n AS id, {pgp} AS email, {pgp} AS phone,
                encrypt(('token ' || n)::bytea, '{PASSPHRASE}', 'aes') AS token,
                current_date - n AS born FROM generate_series(1, 20) n;
            ALTER TABLE {table} ADD PRIMARY KEY (id), ADD UNIQUE (phone);
            UPDATE {table} SET phone = 'damaged' WHERE id = 1;
            GRANT SELECT ON {table} TO {app}; GRANT SELECT (phone) ON {table} TO {group};
            CREATE VIEW {table}_report AS SELECT email, born FROM {table};
            CREATE FUNCTION {table}_phone() RETURNS bytea LANGUAGE plpgsql
                AS 'BEGIN RETURN (SELECT min(phone::text) FROM {table}); END'"""
        )
        common = {"table": table, "key": None, "roles": [app]}
        columns += [common | {"column": name} | form for name, form in forms.items()]
    db.conn.execute("CREATE PUBLICATION feed FOR TABLE crm.t0, crm.t1")
    text = project.write(*columns[:23]).run("plan", expect=3).out
    lines = text.splitlines()
    assert lines[0].startswith("Blocked at phase 1")
    assert len(lines) <= 80, text
    assert len(text.split()) < 2000, text
    shown = re.findall(r"(?m)^  (?:BLOCKER|RISK|WARNING) [^:]+", text)
    assert len(shown) == len(set(shown)) >= 6
    report = plan(project, expect=3)
    for each in report["findings"]:
        assert each["severity"] == "note" or all(name in text for name in each["objects"]), each
    assert all(column["column"] in text for column in report["columns"])
    assert text.count("DROP CONSTRAINT") == 6


def test_run_only_names_the_warnings(project):
    create_player(project.db)
    project.db.conn.execute("ALTER TABLE player ADD CHECK (id > 0) NOT VALID")
    said = project.to(2).text
    assert "not-valid-check" in said
    assert "NOT VALID" not in said


def test_a_statement_is_shown_with_its_constants_hidden(project):
    db = project.db
    create_player(db)
    db.track_statements()
    db.conn.execute("COPY (SELECT pii, 'hunter2' FROM player LIMIT 0) TO '/dev/null'")
    db.conn.execute("SELECT /* hunter2 */ length(pii) FROM player WHERE id = 7")
    text = project.run("plan").text
    assert "`select length(pii) from player where id = $1`" in text
    assert "hunter2" not in text


def test_a_name_cannot_steer_the_terminal_or_fake_a_line(project):
    name = '"x\x1b[2J\nReady. it\'s"'
    create_player(project.db, table=name)
    project.write({"table": name, "key": None})
    for command in (["plan", "--sql"], ["run", "--yes"], ["status"], ["doctor"], ["history"]):
        text = project.run(*command).text
        assert "\x1b" not in text
        assert "\nReady. it" not in text, command


def test_it_waits_for_a_command_that_is_creating_the_extension(project):
    db, other = project.db, project.db.connect()
    create_player(db, 3)
    with other.transaction():
        other.execute(f"{advisory.SCHEMA}; CREATE EXTENSION pg_aegis")
        plan = project.start("plan")
        waiting = "SELECT true FROM pg_stat_activity WHERE %s = ANY (pg_blocking_pids(pid))"
        wait_until(lambda: db.one(waiting, [other.info.backend_pid]), "plan to wait")
    plan.finish()
