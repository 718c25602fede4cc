"""Drafts a whole playbook from a survey of the database."""

import re
import unicodedata
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from aegis_migrate.checks import access, exposure
from aegis_migrate.checks.usersql import copies
from aegis_migrate.database import catalog, hosting
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, shown
from aegis_migrate.discovery import likeness, lookups, plain, proposal
from aegis_migrate.discovery.search import Sampled, Survey
from aegis_migrate.playbook.model import SecretSource
from aegis_migrate.playbook.write import Choice, Draft, Section
from aegis_migrate.schema import bypass, names, state_store
from aegis_migrate.schema.modes import APPLICATION, TRIGGER

DEFAULT_VARIABLE = "PII_PASSPHRASE"
PRIVATE_KEY_FILE = "private-key.asc"


def draft(
    db: Database,
    survey: Survey,
    sources: Sequence[SecretSource],
    folder: Path,
    in_the_clear: Sequence[str] = (),
    dual_write: str | None = None,
) -> Draft:
    tried = sources if can_try_secrets(db) else ()
    found = []
    for sampled in survey.sampled:
        if section := proposal.propose(db, sampled, tried):
            found.append((sampled, section))
        else:
            survey.note_unrecognised(sampled)
    in_use = any(section.secrets for _, section in found)
    for sampled, section in found:
        section.is_confirmed = bool(section.secrets)
        if not section.secrets:
            section.secrets = _placeholder(sampled, section, sources, in_use, folder)
    found = likeness.completed(db, survey, plain.added(db, found, in_the_clear))
    for sampled, section in found:
        _propose_roles(db, sampled, section)
    by_column = {(sampled.table, sampled.column): section for sampled, section in found}
    _share_keys(db, by_column)
    lookups.propose(db, by_column)
    sure = [sampled for sampled, section in found if not section.doubt]
    mode = _mode(db, dual_write)
    sections = likeness.merged(found)
    survey.passed_over = survey.passed_over_in_short()
    # On a server of one's own, a superuser's grant does as well, and `plan` offers both.
    passing = _bypass(db, sure) if hosting.service(db) or mode.value == APPLICATION.name else None
    return Draft(_name(db, sure), sections, mode, survey.unsearched, survey.passed_over, passing)


def _bypass(db: Database, columns: Sequence[Sampled]) -> Choice | None:
    silenced, needed = catalog.may_silence_triggers(db), []
    for table in dict.fromkeys(each.table for each in columns):
        needed += bypass.triggers_needed(db, table, [], silenced)
        needed += bypass.policies_needed(db, table)
    if not needed:
        return None
    guarded = ", ".join(dict.fromkeys(str(each.table) for each in needed))
    return Choice(
        "owner",
        f"Our workers must pass the triggers or row security of {guarded}. So while they run, "
        "those are edited to let only them through.",
    )


def _mode(db: Database, asked: str | None) -> Choice:
    """A server of one's own that lacks pg_aegis may only lack it so far."""
    by_application = "the application seals values itself, and writes both columns."
    if asked == APPLICATION.name:
        return Choice(asked, f"The server needs no extension: {by_application}")
    if not asked and (service := hosting.service(db)):
        return Choice(APPLICATION.name, f"{service.name} has no pg_aegis, so {by_application}")
    reason = 'pg_aegis keeps both columns in step. Where it can\'t be installed, use "application".'
    return Choice(TRIGGER.name, reason)


def can_try_secrets(db: Database) -> bool:
    """pgcrypto is handed secrets through a temporary table."""
    return catalog.extension_schema(db, "pgcrypto") is not None and bool(
        db.value(
            """SELECT has_database_privilege(current_database(), 'TEMP')
            AND NOT current_setting('transaction_read_only')::bool"""
        )
    )


def _placeholder(
    found: Sampled, section: Section, sources: Sequence[SecretSource], in_use: bool, folder: Path
) -> list[SecretSource]:
    if section.form.is_public:
        return [SecretSource("file", PRIVATE_KEY_FILE, folder)]
    if in_use:  # the given secrets belong to other columns, so this one has its own
        words = _words(f"{found.table.name} {found.column} passphrase")
        return [SecretSource("env", re.sub(r"^(?=\d)", "_", "_".join(words).upper()), folder)]
    kept = sources[:1] if section.form.is_raw else sources
    return list(kept) or [SecretSource("env", DEFAULT_VARIABLE, folder)]


def _propose_roles(db: Database, found: Sampled, section: Section) -> None:
    notes = section.role_notes
    users = access.table_users(db, found.table, found.column)
    # SELECT on an encrypted column gives only ciphertext, so it is no reason to grant the key.
    reading = users.readers
    if not section.form.is_plain:
        reading = access.readers_among(db, found.table, found.column, found.decrypting_roles)
    too_wide = exposure.open_roles(db, [*reading, *users.readers, *users.writers])
    section.roles = [role for role in reading if role not in too_wide]
    if unseen := [role for role in users.readers if role not in (*reading, *too_wide)]:
        notes.append(f"Left out, as they were not seen to decrypt it: {', '.join(unseen)}.")
    if too_wide:
        notes.append(f"Left out, as open to all users or to anonymous ones: {', '.join(too_wide)}.")
    if users.is_public:
        notes.append("PUBLIC may read it, but can't have a key: name the roles.")
    if writers := ", ".join(role for role in users.writers if role not in too_wide):
        notes.append(f"These only write it, and need the key to seal: {writers}.")
    if read_all := [role for role in users.read_all if role not in section.roles]:
        notes.append(f"Left out, though in pg_read_all_data: {', '.join(read_all)}.")


def _share_keys(db: Database, sections: dict[tuple[Relation, str], Section]) -> None:
    """A copied value opens only under the key that sealed it, so a copy gets its source's key."""
    in_use = {
        (target.table, name): target.key
        for state in state_store.load_parts(db)
        for target in state.targets
        for name in (target.column, target.new_column)
    }
    known = sections.keys() | in_use.keys()
    pairs = [
        pair
        for pair in copies.copied_columns(db, {table for table, _ in known})
        if set(pair) <= known
    ]
    groups: dict[tuple[Relation, str], set[tuple[Relation, str]]] = {}
    for source, copy in pairs:
        joined = groups.get(source, {source}) | groups.get(copy, {copy})
        groups.update(dict.fromkeys(joined, joined))
    copied = {copy for _, copy in pairs}
    for column in groups.keys() & sections.keys():
        first = min(groups[column], key=lambda each: (each not in in_use, each in copied, each))
        section = sections[column]
        named = {str(sections.get(e) or f"{e[0]}.{shown(e[1])}") for e in groups[column]}
        others = ", ".join(sorted(named - {str(section)})) or "its like in other schemas"
        is_pattern = first not in in_use and sections[first].schemas
        section.key = in_use.get(first) or (
            str(sections[first]) if is_pattern else names.key(*first)
        )
        section.key_note = (
            f"Values are copied between this column and {others}, so they need the same key. "
            "A role that is listed for one gets the key of all."
        )


def _name(db: Database, columns: Sequence[Sampled]) -> str:
    tables = {each.table.name for each in columns}
    subject = tables.pop() if len(tables) == 1 else db.connection.info.dbname
    is_one = len({(each.table.name, each.column) for each in columns}) == 1
    stem = "-".join(_words(f"{subject} {columns[0].column if is_one else 'pii'}"))
    taken = {state.name for state in state_store.load_all(db) if state.has_begun}
    numbered = ((stem or "pii") + (f"-{number}" if number > 1 else "") for number in count(1))
    return next(name for name in numbered if name not in taken)


def _words(text: str) -> list[str]:
    plain = unicodedata.normalize("NFKD", text.lower()).encode("ascii", "ignore").decode()
    return re.findall(r"[a-z0-9]+", plain)
