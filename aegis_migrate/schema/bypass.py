"""What lets a plain owner's workers past the user's triggers and forced row security.

A trigger gets one more test in its WHEN clause, and a table gets one more policy. Nothing is saved
elsewhere: taking the test out of the trigger's present definition gives the user's. So a kill, a
dump, a rename or the user's own change can't leave us with a stale copy to put back.

The server edits the definitions, since a trigger's arguments may hold a passphrase.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from aegis_migrate.database import row_security
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import Database, set_local
from aegis_migrate.database.quoting import Relation, do_block, ident, literal, shown, sql_file
from aegis_migrate.schema.sealed import TRIGGER_PREFIX

_REPLACE = sql_file(__file__, "replace_triggers.sql")
# Under these, a definition that is printed and read again means the same.
_EXACT_TEXT = {
    "search_path": "pg_catalog, pg_temp",
    "extra_float_digits": "3",
    "standard_conforming_strings": "on",
    "quote_all_identifiers": "off",
    "jit": "off",  # it would prolong the exclusive lock
}
# The functions and operators of the trigger `old`, other than PostgreSQL's own.
_USES = """ARRAY(SELECT DISTINCT (refclassid, refobjid)::text
    FROM pg_trigger t JOIN pg_depend ON classid = t.tableoid AND objid = t.oid
    WHERE (tgrelid, tgname) = (old.tgrelid, old.tgname)
      AND refclassid IN ('pg_operator'::regclass, 'pg_proc'::regclass) ORDER BY 1)::text"""

# Our test, as PostgreSQL prints it. Any role can change the setting, and a SECURITY DEFINER
# function or a foreign key's cascade changes CURRENT_USER, but neither changes SESSION_USER.
# It needs nothing of ours, so that dropping our schema can't take the user's trigger along.
_TEST = (
    "(((current_setting('aegis_migrate.worker'::text, true) = 'on'::text)"
    " AND (SESSION_USER = '%s'::name) AND (CURRENT_USER = '%s'::name)) IS NOT TRUE)"
)
_OUR_TEST = (
    f"format({literal(_TEST)}, replace(session_user, '''', ''''''),"
    " replace(current_user, '''', ''''''))"
)
_ANY_TEST = _TEST.replace("(", "[(]").replace(")", "[)]").replace("%s", "(?:[^']|'')*")
_OUTSIDE_QUOTES = """(?:[^'"]|'[^']*'|"[^"]*")*"""
_AROUND_WHEN = (
    f"^({_OUTSIDE_QUOTES} FOR EACH (?:ROW|STATEMENT)) (?:WHEN [(]({_OUTSIDE_QUOTES})[)] )?"
    f"(EXECUTE FUNCTION {_OUTSIDE_QUOTES})$"
)
_WITH_OUR_TEST = f"""CASE WHEN strpos(old.definition, {_OUR_TEST}) > 0 THEN old.definition ELSE (
    SELECT part[1] || ' WHEN (' || {_OUR_TEST} || coalesce(' AND (' || part[2] || ')', '') || ') '
        || part[3] FROM regexp_match(old.definition, {literal(_AROUND_WHEN)}) part) END"""
_BY_USER = f"NOT t.tgisinternal AND t.tgname NOT LIKE '{TRIGGER_PREFIX}%'"
_ON_UPDATE = 16  # a bit of tgtype


class Kind(StrEnum):
    TRIGGER = "trigger"
    POLICY = "policy"


@dataclass(frozen=True, order=True)
class Opening:
    """A trigger of the user's that skips our workers, or a policy of ours."""

    table: Relation
    kind: Kind
    name: str

    def __str__(self) -> str:
        return f"the {self.kind} {shown(self.name)} on {self.table}"


def listed(openings: Sequence[Opening]) -> str:
    more = f" and {len(openings) - 5:,} more" if len(openings) > 5 else ""
    return ", ".join(map(str, openings[:5])) + more


def users_definition(definition: str) -> str:
    """SQL for a trigger's definition without our tests, given SQL for the one that it has."""
    for pattern, instead in (
        (f"{_ANY_TEST} AND ", ""),
        (f"WHEN [(]+{_ANY_TEST}[)]+ EXECUTE", "EXECUTE"),
        (_ANY_TEST, "true"),  # the user has built on the edited definition
    ):
        definition = f"regexp_replace({definition}, {literal(pattern)}, '{instead}', 'g')"
    return definition


def fires_on_update_sql(columns: str) -> str:
    """SQL that is true if the user's trigger `t` is one for an UPDATE of these columns.

    With our BEFORE trigger on the table, PostgreSQL takes every generated column for updated.
    """
    return f"""{_BY_USER} AND t.tgtype & {_ON_UPDATE} <> 0 AND (t.tgattr = '' OR EXISTS (
        SELECT FROM pg_attribute a WHERE a.attrelid = t.tgrelid AND a.attnum = ANY (t.tgattr)
        AND (a.attname = ANY ({columns}) OR a.attgenerated <> '')))"""


def _fires_for_worker_sql(columns: str, as_replica: bool) -> str:
    return f"""{fires_on_update_sql(columns)} AND t.tgenabled IN ('A', '{"OR"[as_replica]}')
        AND strpos(pg_get_triggerdef(t.oid), {_OUR_TEST}) = 0"""


def triggers_needed(
    db: Database, table: Relation, columns: Sequence[str], as_replica: bool
) -> list[Opening]:
    """Those that a worker's write of these columns would fire. A clone counts as its original.

    Workers update partitions directly, so a partitioned table's statement triggers never fire.
    """
    return _openings(
        db,
        Kind.TRIGGER,
        f"""WITH RECURSIVE firing AS (
            SELECT t.tgrelid, t.tgname, t.tgparentid FROM pg_trigger t
            JOIN pg_class c ON c.oid = t.tgrelid AND c.relkind = 'r'
            WHERE t.tgrelid IN {TREE} AND {_fires_for_worker_sql("$2::name[]", as_replica)}
            UNION SELECT t.tgrelid, t.tgname, t.tgparentid
            FROM pg_trigger t JOIN firing ON t.oid = firing.tgparentid)
        SELECT tgrelid, tgname FROM firing WHERE tgparentid = 0""",
        table.sql,
        list(columns),
    )


def policies_needed(db: Database, table: Relation) -> list[Opening]:
    """It leaves out a table where our policy is not allowed, or would not help."""
    return _openings(
        db,
        Kind.POLICY,
        f"""SELECT c.oid, {row_security.POLICY_NAME} FROM pg_class c
        WHERE c.oid IN {TREE} AND row_security_active(c.oid) AND pg_has_role(c.relowner, 'USAGE')
          AND NOT {row_security.HAS_OUR_POLICY} AND {row_security.RESTRICTIVE_POLICIES} = '{{}}'""",
        table.sql,
    )


def in_place(db: Database) -> list[Opening]:
    """In the whole database, for whichever role and migration."""
    # Printing a WHEN clause waits for its table's lock, so first look for our setting's bytes.
    setting = " ".join(map(str, b"aegis_migrate.worker"))
    triggers = f"""SELECT tgrelid, tgname FROM pg_trigger WHERE CASE
        WHEN tgparentid = 0 AND strpos(tgqual::text, '{setting}') > 0
        THEN pg_get_triggerdef(oid) ~ {literal(_ANY_TEST)} END"""
    policies = f"""SELECT polrelid, polname FROM pg_policy
        WHERE starts_with(polname, '{row_security.POLICY_PREFIX}')"""
    return _openings(db, Kind.TRIGGER, triggers) + _openings(db, Kind.POLICY, policies)


def _openings(db: Database, kind: Kind, query: str, *params: object) -> list[Opening]:
    with db.transaction(undo=True, **_EXACT_TEXT):
        found = db.rows(
            f"""SELECT n.nspname, c.relname, found.name::text FROM ({query}) found (relation, name)
            JOIN pg_class c ON c.oid = relation JOIN pg_namespace n ON n.oid = c.relnamespace""",
            *params,
        )
    return sorted(Opening(Relation(schema, table), kind, name) for schema, table, name in found)


def stamps(db: Database, table: Relation, kind: Kind) -> set[str]:
    """They change whenever someone adds, edits or removes such an object in the table's tree."""
    query = (
        f"SELECT t.oid || '/' || t.xmin FROM pg_trigger t WHERE tgrelid IN {TREE} AND {_BY_USER}"
    )
    if kind is Kind.POLICY:
        query = f"""SELECT concat_ws('/', tree.oid, p.oid, p.xmin) FROM {TREE} tree (oid)
            LEFT JOIN pg_policy p ON p.polrelid = tree.oid WHERE row_security_active(tree.oid)"""
    return set(db.column(query, table.sql))


def open_sql(openings: Sequence[Opening]) -> list[str]:
    """The openings are of one kind, and on one table."""
    if openings[0].kind is Kind.TRIGGER:
        return _replace_triggers(openings, _WITH_OUR_TEST)
    (policy,) = openings
    create = (
        f"CREATE POLICY {ident(policy.name)} ON {policy.table.sql} TO CURRENT_USER"
        " USING (aegis_migrate.sees_all_rows("
    )
    code = f"BEGIN EXECUTE {literal(create)} || quote_literal(session_user) || '))'; END"
    return [*close_sql(openings), do_block(code)]


def close_sql(openings: Sequence[Opening]) -> list[str]:
    if openings[0].kind is Kind.TRIGGER:
        return _replace_triggers(openings, users_definition("old.definition"))
    return [f"DROP POLICY IF EXISTS {ident(each.name)} ON {each.table.sql}" for each in openings]


def _replace_triggers(openings: Sequence[Opening], wanted: str) -> list[str]:
    table, names = literal(openings[0].table.sql), _array([each.name for each in openings])
    code = _REPLACE.format(table=table, names=names, wanted=wanted, uses=_USES)
    return [set_local(_EXACT_TEXT), do_block(code)]


def before_write_sql(leaf: Relation, columns: Sequence[str], as_replica: bool) -> str:
    """Fails a worker's write if the user has added or replaced a trigger since we looked.

    No trigger can change while this lock is held.
    """
    code = f"""BEGIN IF EXISTS (
        SELECT FROM pg_catalog.pg_trigger t WHERE t.tgrelid = {literal(leaf.sql)}::regclass
        AND {_fires_for_worker_sql(_array(columns), as_replica)}) THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = {literal(f"a trigger on {leaf} would fire for our workers")},
            HINT = 'No row was written. Run the command again.';
        END IF; END"""
    return f"LOCK TABLE ONLY {leaf.sql} IN ROW EXCLUSIVE MODE; {do_block(code)}"


def _array(names: Sequence[str]) -> str:
    return f"ARRAY[{', '.join(map(literal, names))}]::name[]"
