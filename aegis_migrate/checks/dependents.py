"""The user's objects that depend on a legacy column, and what can be done about each kind."""

import re
from collections.abc import Iterator
from dataclasses import replace

from aegis_migrate.checks.finding import Finding, Remedy, run
from aegis_migrate.database import catalog
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, shown
from aegis_migrate.playbook.write import lookup_fields
from aegis_migrate.schema import dependents as our_dependents
from aegis_migrate.schema import rules, user_indexes
from aegis_migrate.schema.dependents import Dependent
from aegis_migrate.schema.modes import Mode
from aegis_migrate.schema.target import Target

# Each constraint and index by its name in `Dependent`, with its role and the SQL that removes it.
_KEYS_AND_INDEXES = f"""
    SELECT o.identity, CASE k.contype WHEN 'c' THEN 'check' WHEN 'f' THEN 'reference'
               ELSE 'unique' END,
           format('ALTER TABLE %s DROP CONSTRAINT %I;', t.identity, k.conname)
    FROM pg_constraint k, pg_identify_object(k.tableoid, k.oid, 0) o,
         pg_identify_object('pg_class'::regclass, k.conrelid, 0) t
    WHERE k.conrelid IN {TREE} OR k.confrelid IN {TREE}
    UNION ALL
    SELECT o.identity, CASE WHEN i.indisunique THEN 'unique' ELSE 'index' END,
           format('DROP INDEX %s%s;', CASE c.relkind WHEN 'i' THEN 'CONCURRENTLY ' END, o.identity)
    FROM pg_index i JOIN pg_class c ON c.oid = i.indexrelid,
         pg_identify_object(c.tableoid, c.oid, 0) o
    WHERE i.indrelid IN {TREE}"""
_DEPENDED_ON = f"""
    SELECT DISTINCT attname FROM pg_attribute a WHERE attrelid = ANY (ARRAY{TREE}) AND attnum > 0
    AND (attnotnull OR EXISTS (
        SELECT FROM pg_depend
        WHERE (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, attrelid, attnum)
           OR (classid, objid, objsubid) = ('pg_class'::regclass, attrelid, attnum)))"""
_RESPELT = r"""(?:(?:[\w"]+\.)?(?:lower|upper|md5|sha\d+|digest|encode|decode)\()"""
_NOT_COMPARABLE = "Equal plaintexts differ in the new column, and no index can open them"
_BY_ROLE = {
    "unique": "It stays in force up to phase 4: stop there if you need it. To give it up, run:",
    "reference": f"{_NOT_COMPARABLE}, so neither can take this over. Join the tables by another "
    "column, then run:",
    "index": "Once no query needs this index, or has another without the legacy column, run:",
    "check": "Before the drop, have the application make this check, and run:",
}
_BY_KIND = {
    "generated column": "A generated column can't open AEGIS. Before the drop, remove it, or "
    "make it an ordinary column that the application writes.",
    "partition key of": "A partition key can't be changed. Run `aegis-migrate rollback --to 0`, "
    "copy the rows to a table that is partitioned by another column, and migrate that one.",
}


def depended_on(db: Database, table: Relation) -> set[str]:
    """The columns that may have dependents, so that the costly search can skip the others."""
    return set(db.column(_DEPENDED_ON, table.sql))


def findings(db: Database, target: Target, mode: Mode) -> Iterator[Finding]:
    found = our_dependents.of_column(db, target, target.legacy_column)
    found = [each for each in found if each.kind != "publication relation"]  # see publications.py
    is_guarded = found and target.has_rules and mode.uses_extension
    if is_guarded and (own := rules.of_column(db, target.table, target.legacy_column)):
        carried = {check.identity for check in own.checks}
        found = [each for each in found if each.name not in carried]
    removals = db.rows(_KEYS_AND_INDEXES, target.table.sql) if found else []
    remedies = {name: run(_BY_ROLE[role], sql) for name, role, sql in removals}
    for index in user_indexes.of_target(db, target) if found else ():
        if index.is_replaced_by(target):
            found = [each for each in found if each.name != index.identity]
        elif target.legacy.is_randomised and _compares_stored_bytes(db, target, index):
            does = "enforces nothing" if index.index.is_unique else "finds no value"
            text = f"It {does}, since equal values are stored as different bytes. To drop it, run:"
            remedies[index.identity] = replace(remedies[index.identity], text=text)
        else:
            remedies[index.identity] = _by_lookup(index, remedies[index.identity])
    for each in found:
        is_listed = each.kind.endswith(("constraint", "index")) and each.name in remedies
        also = " Until then, it may miss writes made through the new column."
        said = Finding.of(
            "dependent",
            target,
            f"The {each} depends on {target}, and `drop` never cascades."
            + (also if each.kind == "trigger" else ""),
            remedies[each.name] if is_listed else _remedy(db, target, each),
            phase=5,
        )
        yield replace(said, about=each.name)


def _compares_stored_bytes(db: Database, target: Target, index: user_indexes.UserIndex) -> bool:
    """One of its keys is the column, or a digest or another spelling of it."""
    column = re.escape(catalog.quote_ident(db, target.legacy_column))
    return any(re.match(rf"{_RESPELT}*{column}($|[:,)])", key) for key in index.index.keys)


def _by_lookup(index: user_indexes.UserIndex, removal: Remedy) -> Remedy:
    if index.obstacle:
        why = f"`lookup` and `unique` can't take this over, since {index.obstacle}."
        return replace(removal, text=f"{why} {removal.text}")
    edit = (
        f"Put {' and '.join(lookup_fields(*index.fields))} in the column's playbook section, and "
        "our index takes this over. If the migration has begun, first run `aegis-migrate rollback "
        "--to 0`, and name a new `key`."
    )
    if index.index.is_unique:
        return Remedy(f"It stays in force up to phase 4. {edit}")
    return replace(removal, text=f"{edit} Or: {removal.text}")


def how_to_rewrite(db: Database, target: Target) -> str:
    """For SQL that names the legacy column. Every remedy that moves such SQL includes this."""
    new = shown(target.new_column)
    until = "only once the back-fill is done: until then it is NULL in rows that have a value."
    if not target.reader:
        return (
            "There is no reader, so move whatever needs the plaintext into the application. SQL "
            f"may copy the new column, {new}, {until}"
        )
    reader = catalog.quote_table(db, Relation(target.table.schema, target.reader))
    return (
        "`aegis-migrate rewrite` writes the DDL for views and functions. "
        f"Read through the reader: {reader}(p.*) gives the plaintext, where p is the "
        "table's name or alias, or OLD or NEW in a trigger. Its users must be in `roles`, and must "
        f"seal what they store. Write the new column, {new}. Copy the new column {until}"
    )


def _remedy(db: Database, target: Target, dependent: Dependent) -> Remedy | str:
    column, name = catalog.quote_ident(db, target.legacy_column), dependent.name
    new, how = shown(target.new_column), how_to_rewrite(db, target)
    if dependent.kind == "statistics object":
        return run("Before the drop, run:", f"DROP STATISTICS {name};")
    if dependent.kind == "NOT NULL of partition":
        return run("Before the drop, run:", f"ALTER TABLE {name} ALTER {column} DROP NOT NULL;")
    if dependent.kind == "trigger":
        return (
            f"Before the drop, remove it, or create it anew with {new} in place of {column}. {how}"
        )
    if dependent.kind in _BY_KIND:
        return _BY_KIND[dependent.kind]
    if not target.reader:
        return (
            f"In phase 4, remove it, or rewrite it to pass on {new}, which holds AEGIS ciphertext. "
            "Move whatever needs the plaintext into the application. "
            "Keep its definition: a rollback below phase 2 needs it back."
        )
    return (
        f"In phase 3 or 4, remove it, or rewrite it. {how} Keep its definition: a rollback below "
        "phase 3 needs it back."
    )
