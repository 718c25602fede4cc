"""The user's triggers, rules and row security, which the workers must neither fire nor obey."""

from collections.abc import Iterator, Sequence

from aegis_migrate.checks.finding import Finding, Remedy, grant, run
from aegis_migrate.database import catalog, hosting
from aegis_migrate.database.catalog import TREE
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, shown
from aegis_migrate.database.row_security import HAS_OUR_POLICY, RESTRICTIVE_POLICIES
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.schema import bypass
from aegis_migrate.schema.bypass import Opening
from aegis_migrate.schema.target import Target

NOT_SAMPLED = "not-sampled"
OFFER = 'Put bypass = "owner" under [backfill] in the playbook.'
# Workers update partitions directly, so a parent's rules and statement triggers never fire.
# A trigger that a partition inherits is named by its parent, unless it is set differently.
_TRIGGERS = f"""SELECT 'trigger', t.tgname, t.tgenabled::text, c.oid::regclass::text
    FROM pg_trigger t JOIN pg_class c ON c.oid = t.tgrelid
    LEFT JOIN pg_trigger parent ON parent.oid = t.tgparentid
    WHERE t.tgrelid IN {TREE} AND {bypass.fires_on_update_sql("$2")}
      AND (c.relkind = 'r' OR t.tgtype & 1 <> 0)
      AND t.tgenabled IS DISTINCT FROM parent.tgenabled ORDER BY 2, 4"""
_RULES = f"""SELECT 'rule', rulename, ev_enabled::text, c.oid::regclass::text
    FROM pg_rewrite JOIN pg_class c ON c.oid = ev_class
    WHERE ev_class IN {TREE} AND ev_type = '2' AND c.relkind = 'r' ORDER BY 2, 4"""
# What CREATE TRIGGER asks of a role, even for a trigger that is there already.
_MISSING_GRANTS = """SELECT array_remove(ARRAY[
        CASE WHEN NOT has_schema_privilege(p.pronamespace, 'USAGE')
            THEN 'USAGE ON SCHEMA ' || p.pronamespace::regnamespace END,
        CASE WHEN NOT has_function_privilege(p.oid, 'EXECUTE')
            THEN 'EXECUTE ON FUNCTION ' || (pg_identify_object(p.tableoid, p.oid, 0)).identity END,
        CASE WHEN NOT has_table_privilege(t.tgrelid, 'TRIGGER')
            THEN 'TRIGGER ON ' || (pg_identify_object('pg_class'::regclass, t.tgrelid, 0)).identity
        END], NULL)
    FROM pg_trigger t JOIN pg_proc p ON p.oid = t.tgfoid
    WHERE t.tgrelid = $1::regclass AND t.tgname = $2"""


def fired_by_workers(
    db: Database, playbook: Playbook, targets: Sequence[Target]
) -> Iterator[Finding]:
    """`targets` are columns of one table."""
    table, written = targets[0].table, [target.new_column for target in targets]
    silenced = catalog.may_silence_triggers(db)
    firing = db.rows(_RULES, table.sql)
    if not playbook.backfill.bypass:
        firing += db.rows(_TRIGGERS, table.sql, written)
    elif needed := bypass.triggers_needed(db, table, written, silenced):
        yield from irreplaceable(db, needed)
        yield Finding.of(
            "bypass",
            "",
            "While workers write, a test that skips them is added to the WHEN clause of "
            f"{bypass.listed(needed)}. It is then taken out again.",
        )
    for kind, name, enabled, where in firing:
        yield from _fired(db, kind, name, enabled, where, silenced)


def _fired(
    db: Database, kind: str, name: str, enabled: str, table: str, silenced: bool
) -> Iterator[Finding]:
    def alter(action: str) -> str:
        return f"ALTER TABLE {table} {action} {kind.upper()} {catalog.quote_ident(db, name)};"

    offer = f"{OFFER} Or " if kind == "trigger" else 'bypass = "owner" does not pass a rule, so '
    if enabled == "A" or (enabled == "R" and silenced):
        yield Finding.of(
            "user-triggers",
            f"{shown(name)} on {table}",
            f"The {kind} {shown(name)} on {table} is marked "
            f"{'ALWAYS' if enabled == 'A' else 'REPLICA'}, so the back-fill would fire it.",
            run(
                f"{offer}for the time of the back-fill, run:",
                alter("ENABLE" if enabled == "A" else "DISABLE"),
            ),
        )
    if enabled in ("O", "A") and not silenced:
        sql = f"GRANT SET ON PARAMETER session_replication_role TO {catalog.quote_ident(db)};"
        remedy = _by_administrator(db, offer, sql)
        if kind == "rule":
            remedy = remedy.followed_by(
                f"Or, if the application can do without it for that time, run: {alter('DISABLE')}"
            )
        yield Finding.of(
            "user-triggers",
            f"{shown(name)} on {table}",
            f"The back-fill would fire the {kind} {shown(name)} on {table} for every row.",
            remedy,
        )


def irreplaceable(db: Database, triggers: Sequence[Opening]) -> Iterator[Finding]:
    role = catalog.quote_ident(db)
    for each in triggers:
        if missing := db.value(_MISSING_GRANTS, each.table.sql, each.name):
            yield Finding.of(
                "privilege",
                each,
                f"This role may not replace {each}, as the bypass must.",
                grant(
                    *(f"GRANT {privilege} TO {role};" for privilege in missing),
                    text=f"Have the object's owner, or {hosting.administrator(db)}, run:",
                ),
            )


def row_security(db: Database, playbook: Playbook, table: Relation) -> Iterator[Finding]:
    bound = db.rows(
        f"""SELECT (pg_identify_object(c.tableoid, c.oid, 0)).identity, {RESTRICTIVE_POLICIES},
            {HAS_OUR_POLICY}
        FROM pg_class c WHERE c.oid IN {TREE} AND row_security_active(c.oid) ORDER BY 1""",
        table.sql,
    )
    role = catalog.quote_ident(db)
    exempt = f"ALTER ROLE {role} BYPASSRLS;"
    if restricted := [(name, policies) for name, policies, _ in bound if policies]:
        name, policies = restricted[0]
        unforce = " ".join(
            f"ALTER TABLE {each} NO FORCE ROW LEVEL SECURITY;" for each, _ in restricted
        )
        yield Finding.of(
            "row-security",
            table,
            f"Row security on {table} would hide rows from {role}. The policy {shown(policies[0])} "
            f'on {name} is restrictive, so bypass = "owner" can\'t pass it.',
            _by_administrator(db, "So ", exempt).followed_by(
                "Or, if no application connects as the owner or uses the owner's views or SECURITY "
                f"DEFINER functions, run this, and put FORCE back after the migration: {unforce}"
            ),
        )
    elif bound and not playbook.backfill.bypass:
        remedy = _by_administrator(db, f"{OFFER} Or ", exempt)
        yield Finding.of(
            "row-security", table, f"Row security on {table} would hide rows from {role}.", remedy
        )
    elif not all(has_ours for _, _, has_ours in bound):
        yield Finding.of(
            NOT_SAMPLED,
            table,
            f"Row security hides rows of {table}, so its values and secrets were not checked, and "
            "it has no estimate. Each command that reads them adds a policy for itself, makes "
            "those checks first, and removes the policy at its end.",
            "To have `plan` do that too, run it with --bypass.",
        )
    elif bound:
        yield Finding.of(
            "bypass",
            table,
            f"Each command that reads the rows of {table} adds a policy for itself, and removes it "
            "at its end.",
        )


def _by_administrator(db: Database, lead: str, sql: str) -> Remedy:
    """Not every service lets its administrator hand these out, so they are not among the grants."""
    who = hosting.administrator(db)
    if hosting.service(db):
        return run(f"{lead}ask {who} to run this, which not every service allows:", sql)
    return grant(sql, text=f"{lead}have {who} run:")
