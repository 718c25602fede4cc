"""Finds what uses the legacy columns, and writes the two files. The database is only read."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from aegis_migrate.database import quoting
from aegis_migrate.database.connection import READ_SETTINGS
from aegis_migrate.database.quoting import literal
from aegis_migrate.discovery.rewrite import functions, views
from aegis_migrate.discovery.rewrite.change import Change, Context
from aegis_migrate.discovery.rewrite.names import Names
from aegis_migrate.discovery.rewrite.source import Doubt, Source
from aegis_migrate.errors import SecretUnavailable, UsageError
from aegis_migrate.keys import providers, rows
from aegis_migrate.migration.session import Session
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema import dependents
from aegis_migrate.schema.modes import mode_of

FORWARD, UNDO = "forward.sql", "undo.sql"
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_BY_HAND = "`rewrite` does not change this kind of object: `plan` has its remedy"
_FORWARD_HEAD = """\
-- aegis-migrate: apply after phase 3
-- Moves views and functions from pgcrypto to the reader and aegis_encrypt. It holds no passphrase.
-- Whoever uses them must be in the playbook's `roles`, and needs SELECT on the whole table.
-- Run it as their owner, in phase 3 or 4. If a lock is not granted in time, run it again."""
_UNDO_HEAD = """\
-- aegis-migrate: undo before leaving phase 3
-- PRIVATE: this file has the original definitions, which may hold a passphrase. Do not commit it.
-- Run it as their owner, before a rollback below phase 3. After `drop`, first roll back to phase 4.
-- It fills materialized views with pgcrypto, so first set any setting that they read a key from."""
_NO_STATE = "to_regclass('aegis_migrate.migrations') IS NULL"


@dataclass(frozen=True)
class Rewrite:
    playbook: Playbook
    changes: list[Change]

    @property
    def rewritten(self) -> list[Change]:
        return [each for each in self.changes if not each.doubts]

    @property
    def left_alone(self) -> list[Change]:
        return [each for each in self.changes if each.doubts]

    def report(self, folder: Path) -> dict[str, object]:
        return {
            "forward": str(folder / FORWARD) if self.rewritten else None,
            "undo": str(folder / UNDO) if self.rewritten else None,
            "rewritten": [{"kind": each.kind, "name": each.name} for each in self.rewritten],
            "left_alone": [
                {"kind": each.kind, "name": each.name, "line": line or None, "reason": reason}
                for each in self.left_alone
                for line, reason in sorted(set(each.doubts))
            ],
        }

    def forward(self) -> str:
        refusal = "has not reached phase 3: first run aegis-migrate run --to 3"
        guard = self._guard(refusal, _NO_STATE, f"NOT EXISTS ({self._state} phase >= 3)")
        listed = [f"-- Left alone: {_one_line(line)}" for c in self.left_alone for line in lines(c)]
        parts = [(change, change.forward) for change in self.rewritten]
        return "\n".join([_FORWARD_HEAD, *listed, *self._transactions(guard, parts)]) + "\n"

    def undo(self) -> str:
        refusal = "lacks its legacy columns: first run aegis-migrate rollback --to 4"
        gone = "phase = 5 OR renamed OR activity = 'handover'"
        guard = self._guard(refusal, f"EXISTS ({self._state} ({gone}))")
        parts = [(change, change.undo) for change in self.rewritten]
        return "\n".join([_UNDO_HEAD, *self._transactions(guard, parts)]) + "\n"

    @property
    def _state(self) -> str:
        name = literal(self.playbook.name)
        return f"SELECT FROM aegis_migrate.migrations WHERE name = {name} AND"

    def _guard(self, refusal: str, *conditions: str) -> str:
        message = literal(f"The migration {self.playbook.name} {refusal}.")
        checks = "".join(
            f"  IF {each}\n  THEN RAISE USING MESSAGE = {message};\n  END IF;\n"
            for each in conditions
        )
        return "DO " + quoting.body(f" BEGIN\n{checks}END ")

    def _transactions(self, guard: str, parts: list[tuple[Change, Sequence[str]]]) -> Iterator[str]:
        """Each materialized view has its own, so that no view is locked while one is filled."""
        slow = [[part] for part in parts if part[0].kind == views.MATERIALIZED]
        quick = [part for part in parts if part[0].kind != views.MATERIALIZED]
        milliseconds = max(1, round(self.playbook.cutover.lock_timeout * 1000))
        for group in filter(None, [quick, *slow]):
            yield "\nBEGIN;"
            yield "SET LOCAL client_encoding = 'UTF8';"
            yield "SET LOCAL standard_conforming_strings = on;"
            yield "SET LOCAL check_function_bodies = off;"
            yield f"SET LOCAL lock_timeout = '{milliseconds}ms';"
            yield f"{guard};"
            for change, statements in group:
                yield f"\n-- {_one_line(str(change))}"
                yield from (f"{_escaped(each)};" for each in statements)
            yield "COMMIT;"

    def write(self, folder: Path) -> None:
        """An earlier undo file may be the only copy of the originals, so none is replaced."""
        files = {folder / UNDO: (self.undo(), 0o600), folder / FORWARD: (self.forward(), 0o644)}
        for path, (text, _) in files.items():
            if os.path.lexists(path) and not (
                path.is_file() and path.read_bytes() == text.encode()
            ):
                raise UsageError(
                    f"{path} exists, and `rewrite` never overwrites.",
                    f"Name another folder with --out. If you have applied it, keep its {UNDO}.",
                )
        folder.mkdir(parents=True, exist_ok=True)
        for path, (text, mode) in files.items():
            if not path.exists():
                with os.fdopen(
                    os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb"
                ) as file:
                    file.write(text.encode())
        (folder / UNDO).chmod(0o600)


def lines(change: Change) -> list[str]:
    """Why an object is left alone."""
    return [
        f"{change}{f', line {line}' if line else ''}: {reason}."
        for line, reason in sorted(set(change.doubts))
    ]


def prepare(session: Session) -> Rewrite:
    db, playbook = session.db, session.playbook
    if not mode_of(playbook).uses_extension:
        raise UsageError(
            'With dual_write = "application" the server has no key, so no SQL can read or write '
            "the new column.",
            "Move what those views and functions do into the application. `plan` lists them.",
        )
    roles: dict[str, list[str]] = {}
    for target, column in session.columns.items():
        roles.setdefault(target.key, []).extend(column.roles or ())
    for row in rows.fetch(db):
        roles.get(row.name, []).extend(row.roles)
    secrets, schema = set(_secrets(playbook)), session.extension_schema
    # With this search_path PostgreSQL prints every name in full. The rest fix how it prints values.
    printing = {"standard_conforming_strings": "on", "DateStyle": "ISO", "extra_float_digits": "3"}
    printing |= {"IntervalStyle": "postgres", "quote_all_identifiers": "off", "lock_timeout": "10s"}
    printing |= {"idle_in_transaction_session_timeout": "5min"}
    with db.transaction(undo=True, isolation="REPEATABLE READ", **READ_SETTINGS, **printing):
        context = Context(db, Names(db, session.targets, schema), secrets, roles)
        of_views = list(views.changes(context))  # first, since functions may fetch their keys
        changes = [*functions.changes(context), *of_views]
        others = {
            each: None
            for target in session.targets
            for each in dependents.of_column(db, target, target.legacy_column)
            if each.kind in ("trigger", "rule", "policy", "generated column")
        }
    return Rewrite(
        playbook, changes + [Change(e.kind, e.name, doubts=[Doubt(0, _BY_HAND)]) for e in others]
    )


def _secrets(playbook: Playbook) -> Iterator[str]:
    for source in {source for column in playbook.columns for source in column.secrets}:
        with suppress(SecretUnavailable):
            yield providers.tidy(providers.read(source)).decode(errors="replace")


def _one_line(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def _escaped(statement: str) -> str:
    """With Unicode escapes in each quoted name or plain string that has a control character.

    A function's body is one string in dollar quotes, and stays as it is.
    """
    source = Source(statement.encode())
    for token in source.tokens:
        text = source.text[token.start : token.end].decode()
        if text[:1] in ("'", '"') and _CONTROL.search(text):
            escaped = _CONTROL.sub(lambda m: f"\\{ord(m[0]):04X}", text.replace("\\", "\\\\"))
            source.replace((token.start, token.end), f"U&{escaped}")
    return source.edited().decode()
