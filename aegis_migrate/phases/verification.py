"""Compares every row's two plaintexts, and remembers for which partitions that held."""

import logging
from dataclasses import dataclass, replace

import psycopg

from aegis_migrate.backfill import rejects, runs
from aegis_migrate.backfill.convert import BAD_LEGACY, NOT_CONVERTED
from aegis_migrate.backfill.jobs import Job, Kind
from aegis_migrate.backfill.opener import Opener
from aegis_migrate.backfill.rejects import BadRow, Listing
from aegis_migrate.ciphers import _native
from aegis_migrate.ciphers.envelope import HEADER_LEN, SealingKey
from aegis_migrate.database import catalog
from aegis_migrate.database import state as state_store
from aegis_migrate.database.pgcrypto import Pgcrypto
from aegis_migrate.database.quoting import ident
from aegis_migrate.database.target import ROW, Target
from aegis_migrate.errors import GateError
from aegis_migrate.keys import legacy_record
from aegis_migrate.phases import gates
from aegis_migrate.phases.gates import Gate
from aegis_migrate.phases.session import Session
from aegis_migrate.preflight import values

log = logging.getLogger(__name__)

LISTED_ROWS = 100
SERVER_DISAGREES = "the server opens the two values differently"


@dataclass(frozen=True)
class Report:
    rows: int
    found: Listing
    sampled: int  # values that the server opened again
    repaired: int = 0

    @property
    def gate(self) -> Gate:
        if not self.found.total:
            return Gate("verify", True, f"{self.rows:,} rows are verified")
        causes = self.found.causes
        rows = "".join(f"\n  {bad.column}, {bad.row}: {bad.cause}" for bad in self.found.rows[:10])
        remedy = "`aegis-migrate verify --repair` makes the new column follow the legacy one."
        remedy += " Where the new one is right, write the row anew instead."
        if set(causes) == {NOT_CONVERTED}:
            remedy = "Run `aegis-migrate backfill`, and see `aegis-migrate rejects`."
        elif any(cause.startswith(BAD_LEGACY) for cause in causes):
            remedy += " Where the legacy value does not open, add its secret or write the row anew."
        return Gate("verify", False, f"{self.found.total:,} values failed", f"{remedy}{rows}")


def verify(session: Session, repair: bool = False, vouched: frozenset[int] = frozenset()) -> Report:
    state = session.state
    job = Job(
        Kind.VERIFY,
        state.name,
        state.targets,
        repair=repair and state.has_legacy_column,
        mirrored=state.new_is_master and state.has_legacy_column,
        alone=not state.has_legacy_column,
        vouched=vouched,
    )
    stamp = _stamp(session)
    if vouched:
        # Those that are passed over keep the stamps that they were verified under.
        earlier = state.notes["verified"]
        old = {name: was for name, was in earlier["partitions"].items() if _oid(name) in vouched}
        stamp = {**earlier, "partitions": catalog.trigger_stamps(session.db, state.targets) | old}
    session.note("verified", None)
    report = _compare(session, job)
    if job.repair and report.found.total:
        # A repair skips a locked row, so only another pass shows what is left.
        log.info("Repaired what could be of %d values. Verifying again.", report.found.total)
        again = _compare(session, replace(job, repair=False))
        report = replace(again, repaired=max(0, report.found.total - again.found.total))
    if not report.found.total and not job.alone:
        report = replace(
            report, sampled=sum(_ask_server(session, t, report.found) for t in state.targets)
        )
    if not report.found.total:
        session.note("verified", stamp)
    session.record(
        "verify",
        clean=not report.found.total,
        rows=report.rows,
        failed=dict(report.found.causes),
        repaired=report.repaired,
        sampled_on_server=report.sampled,
    )
    return report


def stands(session: Session) -> bool:
    return _writes_unchanged(session) and not _partitions(session)[1]


def partitions_unchanged(session: Session) -> bool:
    return "verify" in session.overrides or not _partitions(session)[1]


def require_clean(session: Session) -> None:
    if stands(session):
        log.info("A clean verify stands.")
    elif "verify" in session.overrides:
        gates.enforce(session, [Gate("verify", False, "no clean verify stands")])
    elif _writes_unchanged(session):
        cover_partitions(session)
    else:
        log.info("Verifying every row.")
        gates.enforce(session, [verify(session).gate])


def cover_partitions(session: Session) -> None:
    """Verifies only what the last verify misses, since daily partitions outrun a whole one."""
    if not partitions_unchanged(session):
        vouched, changed = _partitions(session)
        log.info("Verifying %d tables or partitions that are new or were changed.", len(changed))
        gates.enforce(session, [verify(session, vouched=frozenset(vouched)).gate])


def _partitions(session: Session) -> tuple[set[int], set[int]]:
    """The oids of the partitions that the last clean verify vouches for, and of the rest."""
    verified = (session.state.notes.get("verified") or {}).get("partitions", {})
    stamps = catalog.trigger_stamps(session.db, session.targets)
    changed = {
        _oid(name) for name in stamps if name not in verified or verified[name] != stamps[name]
    }
    return set(map(_oid, stamps)) - changed, changed


def _oid(stamp_name: str) -> int:
    return int(stamp_name.split()[-1])


def _writes_unchanged(session: Session) -> bool:
    verified = session.state.notes.get("verified") or {}
    return bool(verified) and verified.get("writes") == _stamp(session).get("writes")


def _stamp(session: Session) -> dict[str, object]:
    stamp: dict[str, object] = {"partitions": catalog.trigger_stamps(session.db, session.targets)}
    if session.state.by_application:
        # Nothing on the server checks what such an application writes, so each write voids it.
        stamp["writes"] = [state_store.clock(session.db, t, "new") for t in session.targets]
    return stamp


def _compare(session: Session, job: Job) -> Report:
    outcome = session.work(job)
    found = rejects.differences(session.db, job, LISTED_ROWS)
    # Another operator's verify replaces our run, and takes its findings along.
    runs.status(session.db, outcome.run)
    return Report(outcome.rows_done + outcome.rows_rejected, found, 0)


def _ask_server(session: Session, target: Target, found: Listing) -> int:
    """A sample again, with none of the workers' code: real pgcrypto, and the server's AEGIS."""
    db, keyring = session.db, session.keyring
    secrets = legacy_record.load(keyring, target)
    if secrets is None:
        raise GateError(
            f"The legacy secrets of {target} are not stored.", "Run `aegis-migrate doctor`."
        )
    new = f"{ROW}.{target.new_sql}"
    key = catalog.row_key_sql(db, target.table).replace(f'{ROW}."ctid"', "'sampled'")
    rows = values.sample_rows(
        db, target, new, key, where=f"substr({new}, 1, 1) <> decode('00', 'hex')"
    )
    opener = Opener(db, target.legacy, secrets, db.encoding)
    expected = opener.open_with_pgcrypto([row[0] for row in rows])
    actual = _open_sealed(
        session, target, [row[1] for row in rows], Pgcrypto(db, target.legacy, secrets)
    )
    for row, old, sealed in zip(rows, expected, actual, strict=True):
        if old != sealed or isinstance(old, str):
            found.causes[SERVER_DISAGREES] += 1
            found.rows.append(BadRow(str(target), row[2], SERVER_DISAGREES))
    return len(rows)


def _open_sealed(
    session: Session, target: Target, sealed: list[bytes], server: Pgcrypto
) -> list[bytes | str]:
    db, keyring = session.db, session.keyring
    if not session.state.by_application:
        try:
            with db.transaction(undo=True):
                call = f"{ident(session.extension_schema)}.aegis_decrypt_bytea(value, $2::text)"
                return db.column(
                    f"SELECT {call} FROM unnest($1::bytea[]) value", sealed, target.key
                )
        except psycopg.errors.InsufficientPrivilege:
            pass  # the migrating role holds the root key, but need not have a grant
    opened: dict[bytes, bytes | str] = {}
    for version in keyring.versions(target.key):
        under = [value for value in sealed if value[1:5] == version.id.to_bytes(4, "big")]
        key = keyring.key(version)
        if session.state.by_application:  # no extension: our C core stands in for it
            opened.update((value, _open_natively(key, value)) for value in under)
        else:
            opened.update(zip(under, server.aegis_decrypt(under, key.secret), strict=True))
    return [opened.get(value, "unknown key") for value in sealed]


def _open_natively(key: SealingKey, sealed: bytes) -> bytes | str:
    body_at = HEADER_LEN + key.format.key_len
    header, nonce, body = sealed[:HEADER_LEN], sealed[HEADER_LEN:body_at], sealed[body_at:]
    plaintext = _native.aegis_decrypt(key.secret, nonce, body, header, key.format.tag_len)
    return "bad tag" if plaintext is None else plaintext
