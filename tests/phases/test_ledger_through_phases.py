"""Concurrent writers lose nothing, and never fail, through every phase and every rollback."""

import pytest

from support.ledger import Ledger
from support.servers import VERSION

LONGEST_WAIT = "4s"  # twenty lock budgets, so that only a stall trips it, and not a slow machine


def step(project, ledger, *command, phase, may_lack="pii_aegis"):
    project.run(*command)
    assert project.status()["phase"] == phase
    ledger.wait_for_traffic(40)
    ledger.check(may_lack=may_lack)


def test_five_phases_and_every_rollback(project):
    ledger = Ledger(project.db.dsn, lock_timeout=LONGEST_WAIT).create(600, cheap=True)
    project.write(backfill={"workers": 2, "batch_rows": 20})
    before = project.schema()
    with ledger:
        step(project, ledger, "add-columns", phase=1)
        step(project, ledger, "rollback", "--yes", phase=0)
        assert project.schema() == before
        step(project, ledger, "add-columns", phase=1)
        ledger.knows_new_column = True
        step(project, ledger, "dual-write", phase=2)
        step(project, ledger, "rollback", "--yes", phase=1)
        assert project.db.one("SELECT count(pii_aegis) FROM player") == 0
        step(project, ledger, "dual-write", phase=2)
        ledger.knows_new_column = False
        step(project, ledger, "backfill", phase=3, may_lack=None)
        ledger.deploy("both")
        step(project, ledger, "verify", phase=3, may_lack=None)
        ledger.deploy("old")
        step(project, ledger, "rollback", "--yes", phase=2)
        step(project, ledger, "backfill", phase=3, may_lack=None)
        ledger.deploy("both")
        step(project, ledger, "flip", phase=4, may_lack=None)
        step(project, ledger, "rollback", "--yes", phase=3, may_lack=None)
        step(project, ledger, "flip", phase=4, may_lack=None)
        ledger.deploy("new")
        project.see_old_readers_stop()
        step(project, ledger, "drop", "--yes", phase=5, may_lack=None)
        step(project, ledger, "verify", phase=5, may_lack=None)
        step(project, ledger, "rollback", "--yes", phase=4, may_lack=None)
        ledger.deploy("both")
        step(project, ledger, "verify", phase=4, may_lack=None)
        ledger.deploy("old")
        step(project, ledger, "rollback", "--to", 0, "--yes", phase=0)


@pytest.mark.slow
@pytest.mark.parametrize("version", sorted({15, 16, 17, 18} - {VERSION}))
def test_five_phases_and_back_on_the_other_versions(make_server, make_db, make_project, version):
    project = make_project(make_db(server=make_server(version)))
    with Ledger(project.db.dsn, lock_timeout=LONGEST_WAIT).create(300, cheap=True) as ledger:
        step(project, ledger, "run", "--to", 3, "--yes", phase=3)
        ledger.deploy("both")
        step(project, ledger, "run", "--to", 4, "--yes", phase=4, may_lack=None)
        ledger.deploy("new")
        project.see_old_readers_stop()
        step(project, ledger, "drop", "--yes", phase=5, may_lack=None)
        step(project, ledger, "rollback", "--to", 3, "--yes", phase=3, may_lack=None)
        ledger.deploy("old")
        step(project, ledger, "rollback", "--to", 0, "--yes", phase=0)
