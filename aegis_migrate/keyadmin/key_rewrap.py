"""Moves every row of `aegis.keys` under another root key. No data key or value changes."""

from aegis_migrate.checks import replication, server
from aegis_migrate.database import catalog
from aegis_migrate.keyadmin.key_session import KeySession
from aegis_migrate.keys import editing, rows
from aegis_migrate.keys.root import fingerprint
from aegis_migrate.locking.standbys import replica_name


def current_roots(session: KeySession) -> list[bytes]:
    """The playbook's root keys, once it is sure that they open every row."""
    keyring = session.keyring
    for row in keyring.rows:
        keyring.payload(row)
    return session.keys.roots


def others_in_use(session: KeySession, root: bytes) -> list[str]:
    return sorted({row.root_fingerprint for row in rows.fetch(session.db)} - {fingerprint(root)})


def has_extension(session: KeySession) -> bool:
    return catalog.extension_schema(session.db, "pg_aegis") is not None


def unready_hosts(session: KeySession, root: bytes) -> list[str]:
    """A sentence for each server that would fail a query once the rows are under this key."""
    wanted = [fingerprint(root)]
    status = catalog.extension_status(session.db)
    if status is None:
        return []
    problems = {"The primary": server.missing_root_key(status, wanted)}
    for dsn in session.playbook.cutover.replicas:
        name = f"The replica {replica_name(dsn)}"
        problems[name] = problems.get(name) or replication.standby_problem(dsn, wanted)
    return [f"{host}: {problem}" for host, problem in problems.items() if problem]


def unlisted_replicas(session: KeySession) -> int:
    connected: int = session.db.value("SELECT count(*) FROM pg_stat_replication")
    return max(0, connected - len(session.playbook.cutover.replicas))


def rewrap(session: KeySession, root: bytes) -> int:
    """In one transaction. Returns the number of rows that it changed."""
    db, keyring, new = session.db, session.keyring, fingerprint(root)
    with editing.editing(db, keyring):
        moved = [row for row in keyring.rows if row.root_fingerprint != new]
        for row in moved:
            rows.store(db, row.wrap(root, keyring.payload(row)))
        if moved:
            old = sorted({row.root_fingerprint for row in moved})
            session.history.record("keys rewrap", old_roots=old, new_root=new, rows=len(moved))
    return len(moved)
