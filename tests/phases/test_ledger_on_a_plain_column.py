"""The ledger on a column that is not encrypted, with every statement of ours in the log."""

import hashlib
import re
from contextlib import ExitStack
from urllib.parse import quote

import pytest

from aegis_migrate.integrations import Client, Flags
from support import wait_until
from support.ledger import Ledger
from support.ledger_styles import ByFlags, PlainStyle


@pytest.mark.parametrize("mode", ["trigger", pytest.param("application", marks=pytest.mark.soak)])
def test_five_phases_and_back_with_no_value_in_the_log(make_server, make_db, make_project, mode):
    by_trigger = mode == "trigger"
    db = make_db(server=make_server(extension=by_trigger))
    project = make_project(db)
    project.write(
        {"legacy.form": "plain", "legacy.secret": None},
        backfill={"workers": 2, "batch_rows": 20},
        dual_write=mode,
    )
    ledger = Ledger(db.dsn, styles={"old": PlainStyle()}, pace=0.02).create(300, cheap=True)
    db.conn.execute(
        f"""ALTER TABLE player ALTER pii TYPE text
        USING pgp_sym_decrypt(pii, '{ledger.passphrase}');
        DROP EXTENSION pgcrypto"""
    )
    logging = "-c log_statement=all -c log_parameter_max_length_on_error=-1"
    project.env["AEGIS_MIGRATE_DSN"] += f"?options={quote(logging)}"
    before, values, state = project.schema(), set(), []

    def step(*command, may_lack=None, flags=None):
        state.append(project.run(*command).text)
        if flags and not by_trigger:
            wait_until(lambda: client.flags() == Flags(*flags), "the client to see the flags")
        ledger.wait_for_traffic(30)
        ledger.check(may_lack=may_lack)
        values.update(row.pii for row in ledger.rows.values() if row.pii)
        state.append(project.dump("--schema=aegis*"))

    with ExitStack() as stack:
        if not by_trigger:
            client = stack.enter_context(Client.from_playbook(project.playbook, db.dsn))
            ledger.styles["new"] = ByFlags(client, PlainStyle())
        stack.enter_context(ledger)
        step("run", "--to", 2, "--yes", may_lack="pii_aegis", flags=("legacy", "both"))
        ledger.deploy("old" if by_trigger else "new")
        step("backfill")
        ledger.deploy("both" if by_trigger else "new")
        step("flip", flags=("aegis", "both"))
        ledger.deploy("new")
        if by_trigger:
            project.see_old_readers_stop()
        step("drop", "--yes", flags=("aegis", "aegis"))
        step("rollback", "--yes", flags=("aegis", "both"))
        step("verify")
        step("rollback", "--yes")
        ledger.deploy("old")
        step("rollback", "--yes", may_lack="pii_aegis")
        step("rollback", "--yes", may_lack="pii_aegis")
        step("rollback", "--yes")
    assert project.schema() == before

    seen = db.server.log_path.read_text() + "".join(state)
    assert "write_in_parts" in seen
    assert "COPY pg_temp.aegis_batch" in seen
    assert not re.search(f"secret é|{'secret é'.encode().hex()}", seen)
    for value in (each.encode() for each in values if len(each) > 8):
        assert value.decode() not in seen
        assert value.hex() not in seen
        assert hashlib.sha256(value).hexdigest() not in seen
