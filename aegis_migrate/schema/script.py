"""One DO block that gives a database with no legacy value its sealed columns, and records them.

`schema` prints it, and the ORM integrations run it. script.sql decides what to do, at run time.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from aegis_migrate.ciphers import lookup
from aegis_migrate.ciphers.envelope import CIPHERS, SealingKey
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.quoting import Relation, body, do_block, ident, literal, sql_file
from aegis_migrate.keys import rows
from aegis_migrate.locking import advisory
from aegis_migrate.playbook.model import Column, Playbook
from aegis_migrate.schema import (
    definition,
    equality,
    facts,
    guard,
    lookup_indexes,
    matcher,
    state_store,
    tracking,
)
from aegis_migrate.schema.modes import mode_of
from aegis_migrate.schema.rules import Rules
from aegis_migrate.schema.target import Target

TENANT = "aegis_each_tenant"  # stands for the name of each schema that matches
_MEMBER = Relation("aegis", "each_member")  # stands for each partition or child
_MEMBER_INDEX = "aegis_member_index"
_LARGEST_TABLE = 32 << 20  # it is read under an exclusive lock
_WRAPPING = CIPHERS["aegis-256"].overhead
_CODE = sql_file(__file__, "script.sql")
_PLACEHOLDER = re.compile(r"\{\{(\w+)(?: (.+?))?\}\}")
# As `quoting.shown`.
_SHOWN = """CASE WHEN ({0}) COLLATE "C" ~ '^[a-z_][a-z0-9_]*$'
            THEN {0} ELSE quote_ident({0}) END"""


@dataclass(frozen=True)
class Entry:
    column: Column
    target: Target
    rules: Rules | None
    schemas: str | None = None  # a regular expression, if the target's schema is TENANT


def block(
    playbook: Playbook,
    entries: Sequence[Entry],
    extension_schema: str,
    views: Sequence[tuple[str, str]] = (),
    edition: int | None = None,
) -> str:
    """With no edition, the caller makes the keys and the guards' records afterwards."""
    mode, home = mode_of(playbook), ident(extension_schema)
    listed = [
        (
            each.schemas,
            json.dumps(_about(playbook, each, extension_schema), ensure_ascii=False),
            _script(_objects(playbook, each, extension_schema)),
        )
        for each in entries
    ]
    first_facts = [facts.HAS_MARKERS.to(True), facts.OBJECTS_VERSION.to(state_store.VERSION)]
    locks = (advisory.SCHEMA, advisory.KEYS, advisory.migration(playbook.name))
    extension = [f"CREATE EXTENSION IF NOT EXISTS pg_aegis SCHEMA {home}"] * mode.uses_extension
    values = {
        "migration": _text(playbook.name),
        "mode": literal(mode.name),
        "edition": "NULL" if edition is None else str(edition),
        "makes_keys": str(mode.uses_extension and edition is not None).lower(),
        "entries": _array(listed),
        "views": _array([(name, f"\n{sql}\n") for name, sql in views]),
        "locks": ";\n".join(each.replace("SELECT", "PERFORM", 1) for each in locks),
        "lock_timeout": f"'{max(1, round(playbook.cutover.lock_timeout * 1000))}ms'",
        "set_up": ";\n".join([*extension, _set_up()]),
        "version": str(state_store.VERSION),
        "extension": home,
        "family": TREE.replace("$1", "sealed_table"),
        "largest": str(_LARGEST_TABLE),
        "tenant": literal(TENANT),
        "member": literal(_MEMBER.sql),
        "member_index": literal(ident(_MEMBER_INDEX)),
        "shortest_caseless": str(_WRAPPING + len(lookup.new_key("caseless"))),
        "is_all_born": str(all(column.type for column in playbook.columns)).lower(),
        "first_facts": state_store.as_json(dict(first_facts)),
    }
    code = _PLACEHOLDER.sub(lambda it: _SHOWN.format(it[2]) if it[2] else values[it[1]], _CODE)
    return do_block(f"\n{code}\n")


def _objects(playbook: Playbook, entry: Entry, extension_schema: str) -> list[str]:
    target = replace(entry.target, children=())  # the database that runs this may have others
    statements = definition.on_table(target)
    if mode_of(playbook).uses_extension:
        statements += definition.functions(target, extension_schema)
        statements += definition.guarding(target, entry.rules, extension_schema)
    return [*statements, *tracking.mark(target)]


def _about(playbook: Playbook, entry: Entry, extension_schema: str) -> dict[str, object]:
    """What script.sql needs to know of a column, beside its objects."""
    target, is_born = entry.target, not entry.target.source.has_column
    normaliser = equality.normaliser(target.lookup, target.value_type)
    key = SealingKey.generate(0, CIPHERS[target.cipher], lookup.new_key(normaliser))  # for its size
    index = lookup_indexes.of_tags(target)
    child = replace(target, table=_MEMBER, pinned_name=target.stable_name, children=())
    is_guarded = mode_of(playbook).uses_extension
    return {
        "name": target.stable_name,
        "slug": target.slug,
        "target": target.to_json(),
        "is_born": is_born,
        "format": key.format.id,
        "normaliser": normaliser or "",
        "wrapped_length": _WRAPPING + len(key.payload),
        "roles": _roles(playbook, entry, (True, False)),
        "own_roles": _roles(playbook, entry, (is_born,)) or None,
        "guard_record": guard.record_name(target),
        "rules": guard.rules_argument(target),
        "index": index.name,
        "short_index": index.name.encode()[:49].decode(errors="ignore"),  # as `Index.name_on` cuts
        "on_leaf": _script([index.create_sql(_MEMBER, _MEMBER_INDEX)] if target.lookup else []),
        "on_child": _script(guard.install(child, None, extension_schema) if is_guarded else []),
        "no_indexes": _script(lookup_indexes.remove(target)),
        "no_matcher": _script(matcher.remove(replace(target, lookup="exact"))),
    }


def _roles(playbook: Playbook, entry: Entry, born: tuple[bool, ...]) -> list[str] | None:
    """Those that the playbook lists for its key, under columns that are born sealed or are not."""
    sharing = [each for each in playbook.columns if each.key == entry.target.key]
    listed = [
        column.roles
        for column in (entry.column, *sharing)
        if column.roles is not None and bool(column.type) in born
    ]
    return sorted({role for roles in listed for role in roles}) if listed else None


def _set_up() -> str:
    """Our two schemas, as `state_store.create` leaves them. A dump of the schema has no rows."""
    version, newest = "(SELECT max(version) FROM aegis_migrate.version)", state_store.VERSION
    steps = {
        "to_regclass('aegis.keys') IS NULL": sql_file(rows.__file__, "keys.sql"),
        "to_regclass('aegis_migrate.version') IS NULL": state_store.CREATE_SCHEMA,
        f"{version} IS NULL": f"INSERT INTO aegis_migrate.version VALUES ({newest})",
        **{
            f"{version} = {each - 1}": sql_file(__file__, f"upgrade_{each}.sql")
            for each in range(2, newest + 1)
        },
    }
    return ";\n".join(
        f"IF {test} THEN EXECUTE {body(_script([sql]))}; END IF" for test, sql in steps.items()
    )


def _script(statements: Sequence[str]) -> str:
    return "".join(f"\n{statement};" for statement in statements) + "\n"


def _array(items: Sequence[Sequence[str | None]]) -> str:
    listed = ("[\n" + ",\n".join(map(_text, each)) + "]" for each in items)
    return f"ARRAY[{','.join(listed)}]::text[]"


def _text(text: str | None) -> str:
    """Flyway and Liquibase would take a `${` in a user's name or CHECK for their placeholder."""
    if text is None:
        return "NULL"
    pieces = re.split(r"(?<=\$)(?=\{)", text)
    return " || ".join(body(each) if each.startswith("\n") else literal(each) for each in pieces)
