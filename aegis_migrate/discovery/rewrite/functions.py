"""Rewrites functions, procedures and trigger functions.

CREATE OR REPLACE keeps a function's owner, grants and comment, and PostgreSQL prints its options.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from aegis_migrate.checks.usersql import syntax, until_the_drop
from aegis_migrate.checks.usersql.outline import Piece, Tokens
from aegis_migrate.checks.usersql.syntax import Token, Unparsable
from aegis_migrate.checks.usersql.usage import Value
from aegis_migrate.database import catalog, quoting
from aegis_migrate.database.quoting import literal, shown
from aegis_migrate.discovery.callers import CIPHER_FUNCTIONS, USERS_FUNCTION
from aegis_migrate.discovery.rewrite import fetches, passphrases
from aegis_migrate.discovery.rewrite.change import Change, Context
from aegis_migrate.discovery.rewrite.expressions import does_not_open
from aegis_migrate.discovery.rewrite.fetches import Fetches
from aegis_migrate.discovery.rewrite.names import Names, Range
from aegis_migrate.discovery.rewrite.passphrases import Origins
from aegis_migrate.discovery.rewrite.queries import Queries
from aegis_migrate.discovery.rewrite.reading import Reading
from aegis_migrate.discovery.rewrite.source import Doubt, Source
from aegis_migrate.schema.target import Target

UNPARSABLE = "the parser can't read it"
# Printing a parsed body locks its tables, so those come only if they depend on a migrated one.
_FUNCTIONS = f"""
    SELECT p.oid, p.oid::regprocedure::text, p.proname, p.prokind = 'p', l.lanname,
        {catalog.utf8_bytes_sql("p.prosrc")}, p.prosqlbody IS NOT NULL, p.prosecdef,
        pg_get_userbyid(p.proowner), p.prorettype NOT IN ('void'::regtype, 'trigger'::regtype),
        (SELECT substr(s, 13) FROM unnest(p.proconfig) s WHERE s LIKE 'search\\_path=%'),
        coalesce(p.proargnames, '{{}}'),
        ARRAY(SELECT t.typrelid
              FROM unnest(coalesce(p.proallargtypes, p.proargtypes::oid[])) WITH ORDINALITY a(id, n)
              JOIN pg_type t ON t.oid = a.id ORDER BY a.n)
    FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang
    JOIN pg_namespace n ON n.oid = p.pronamespace
    WHERE {USERS_FUNCTION} AND (p.prosqlbody IS NULL OR p.oid IN (
        SELECT objid FROM pg_depend WHERE classid = 'pg_proc'::regclass
          AND refclassid = 'pg_class'::regclass AND refobjid = ANY ($1::oid[])))
      AND NOT (p.proname = ANY ($2::text[]) AND p.prosrc ~ 'aegis_') ORDER BY 2"""
_TRIGGERS = """SELECT tgfoid, tgrelid, tgtype & 2 <> 0, tgoldtable, tgnewtable FROM pg_trigger
    WHERE NOT tgisinternal AND tgparentid = 0"""
_HAS_COLUMN = (
    "EXISTS (SELECT FROM pg_catalog.pg_attribute aegis "
    "WHERE aegis.attrelid = TG_RELID AND aegis.attname = {})"
)
_NOT_IN_STEP = "a BEFORE trigger runs before NEW's two columns are in step: use an AFTER trigger"
_SHARED = "its triggers are on several tables: give each table a function of its own"
_LENDS_KEY = (
    "it is SECURITY DEFINER, and its caller gives the passphrase. With the reader, everyone who "
    "may call it would get the plaintext: settle who may, and rewrite it by hand"
)


@dataclass(frozen=True)
class _Function:
    oid: int
    signature: str
    name: str
    is_procedure: bool
    language: str
    body: bytes = field(repr=False)
    is_parsed: bool
    is_definer: bool
    owner: str
    returns_data: bool
    path: str | None
    parameters: list[str]
    parameter_tables: list[int]


def changes(context: Context) -> Iterator[Change]:
    db, names = context.db, context.names
    rows = _trigger_rows(context)
    ours = [name for each in names.targets for name in (each.reader, each.matcher) if name]
    untouched = []
    for function in (_Function(*row) for row in db.rows(_FUNCTIONS, list(names.migrated), ours)):
        variables = {function.name: Range(function.name, function.parameters)}
        for name, table in zip(function.parameters, function.parameter_tables, strict=False):
            variables[name] = names.of_oid(name, table) if table else Range(name, ())
        variables |= rows.get(function.oid, {})
        has_row = names.migrated.keys() & function.parameter_tables or any(
            row.targets for row in variables.values()
        )
        text = catalog.decode_text(function.body)
        kind = "procedure" if function.is_procedure else "function"
        change = Change(kind, function.signature)
        try:
            if function.is_parsed or has_row or _mention(text, names.tables):
                change = _rewrite(context, function, variables, change)
        except Unparsable:
            is_affected = function.is_parsed or _mention(text, names.legacy_columns)
            change = replace(change, doubts=[Doubt(0, UNPARSABLE)] if is_affected else [])
        if change.forward or change.doubts:
            yield change
        else:
            untouched.append((function, change))
    for function, change in untouched:
        if doubts := _fetches_for_others(context, function):
            yield replace(change, doubts=doubts)


def _fetches_for_others(context: Context, function: _Function) -> list[Doubt]:
    """It may test for the passphrase, or pass it to a function that is rewritten."""
    sought = {each for each in context.fetches if each.kind != "variable" and each.name}
    text = catalog.decode_text(function.body)
    is_source = fetches.Fetch("function", function.name) in sought
    if is_source or _mention(text, set(CIPHER_FUNCTIONS)):
        return []
    match = _mention(text, {each.name for each in sought})
    return [Doubt(text.count("\n", 0, match.start()) + 1, fetches.STILL_FETCHES)] if match else []


def _mention(text: str, words: set[str]) -> re.Match[str] | None:
    spellings = {each for word in words for each in (word, word.replace('"', '""'))}
    pattern = "|".join(map(re.escape, sorted(spellings)))
    return re.search(rf"(?<!\w)({pattern})(?!\w)", text, re.IGNORECASE) if words else None


def _trigger_rows(context: Context) -> dict[int, dict[str, Range]]:
    """By function: what OLD, NEW and the transition tables are, if any is a migrated table's."""
    triggers: dict[int, list[tuple[int, bool, list[str]]]] = {}
    for function, table, is_before, *transitions in context.db.rows(_TRIGGERS):
        triggers.setdefault(function, []).append(
            (table, is_before, list(filter(None, transitions)))
        )
    found = {}
    for function, its in triggers.items():
        each = [context.names.migrated.get(table, {}) for table, _, _ in its]
        targets = {column: target for some in each for column, target in some.items()}
        shared = _SHARED if any(some != targets for some in each) else ""
        early = _NOT_IN_STEP if any(is_before for _, is_before, _ in its) else ""
        found[function] = {
            "old": Range("old", (), targets, shared),
            "new": Range("new", (), targets, shared or early),
        } | {
            name: Range(name, None, targets, "a transition table has no reader: use a row trigger")
            for _, _, transitions in its
            for name in transitions
        }
    return found


def _rewrite(
    context: Context, function: _Function, variables: dict[str, Range], change: Change
) -> Change:
    db, names = context.db, context.names
    if function.language not in ("sql", "plpgsql"):
        text = catalog.decode_text(function.body)
        match = _mention(text, names.legacy_columns)
        line = text.count("\n", 0, match.start()) + 1 if match else 0
        reason = f"it is in {shown(function.language)}, and may name a migrated column"
        return replace(change, doubts=[Doubt(line, reason)] if match else [])
    printed = catalog.utf8_bytes_sql("pg_get_functiondef($1::oid)")
    whole = Source(db.value(f"SELECT {printed}", function.oid).rstrip())
    header = syntax.parse(whole.text)
    source = whole if function.is_parsed else Source(function.body)
    path = [each.name for each in syntax.tokens(function.path or "") if each.name]
    reading = Reading(names.catalog, variables=dict.fromkeys(variables, Value()), source=source)
    queries = Queries(reading, names, path, variables)
    if function.language == "plpgsql":
        _read_plpgsql(queries)
    else:
        queries.sql(header if function.is_parsed else syntax.parse(source.text))
    queries.finish()
    _doubt_strings(queries, reading.is_dynamic)
    if not source.edits and not source.doubts:
        return change

    fetched = Fetches(reading, names, queries.trees)
    fetched.remove_guards()
    keys = passphrases.keys_in(queries.trees, names)
    origins = Origins().trace(keys, source, fetched.definitions)
    passphrases.remove_unused(source, sorted(origins.variables), fetched.definitions)
    secrets = {*context.secrets, *origins.constants}
    secrets |= set(passphrases.set_by([*header, *queries.trees], origins))
    if not source.doubts:
        _doubt_secrets(source, secrets)
    if not source.doubts:
        fetched.doubt_the_rest(function.parameters)
    if function.is_definer:
        source.doubts += context.owner_doubts(function.owner, queries.used)
        given = Origins().trace(queries.read_keys, source, fetched.definitions)
        by_caller = {n for n in given.variables if n in function.parameters or n.startswith("$")}
        if function.returns_data and (given.settings or by_caller):
            source.doubt(-1, _LENDS_KEY)
    if not function.is_parsed:
        quoted = whole.tokens[-1]
        tag = whole.text[quoted.start : whole.text.index(b"$", quoted.start + 1) + 1].decode()
        code = source.edited().decode()
        requoted = quoting.body(code) if tag in code + "$" else f"{tag}{code}{tag}"
        whole.replace((quoted.start, quoted.end), requoted)
        if passphrases.holding(whole.tokens[:-1], secrets):
            source.doubt(-1, f"in a default or a SET clause, {passphrases.HOLDS_ONE}")
    if source.doubts:
        return replace(change, doubts=source.doubts)
    context.fetches.update(fetched.needless)
    return replace(change, forward=[whole.edited().decode()], undo=[whole.text.decode()])


def _doubt_secrets(source: Source, secrets: set[str]) -> None:
    for token in passphrases.holding([*source.tokens, *source.comments], secrets):
        if source.is_kept(token.start):
            source.doubt(token.start, passphrases.HOLDS_ONE)


def _read_plpgsql(queries: Queries) -> None:
    source, reading, variables = queries.source, queries.reading, queries.variables
    reading.block(source.tokens)
    queries.prefers_variables = any(each.key == "use_variable" for each in source.tokens)
    for each in reading.outline.definitions:
        if each.type:
            row = _declared(queries, each.name, each.type)
            if (other := variables.get(each.name, row)) != row and (other.targets or row.targets):
                doubt = "two variables have that name: rename one"
                row = Range(each.name, None, {**other.targets, **row.targets}, doubt)
            variables[each.name] = row
    for tokens in reading.outline.assigned:
        for holder, dot, column in zip(tokens, tokens[1:], tokens[2:], strict=False):
            targets = variables[holder.name].targets if holder.name in variables else {}
            if dot.key == "." and column.name in targets:
                reason = f"it assigns {targets[column.name]} in a row: have the statement write it"
                source.doubt(holder.start, reason)
    for piece, trees in reading.pieces:
        if until_the_drop.marks(source.text[: piece.tokens[0].start].decode()):
            continue
        try:
            if trees is None:
                raise Unparsable
            for tree in trees:
                queries.copied.clear()
                queries.statement(tree, piece.is_expression)
                _copy_as_stored(queries, piece)
        except Unparsable:
            if _is_affected(piece, queries.names):
                source.doubt(piece.tokens[0].start, UNPARSABLE)


def _copy_as_stored(queries: Queries, piece: Piece) -> None:
    """A trigger's copy of a value that does not open must go from one legacy column to the other.

    So the statement stays as it was for such a value, for as long as that column exists.
    """
    source, span = queries.source, (piece.tokens[0].start, piece.tokens[-1].end)
    uses = [each for each in queries.copied if each.row.name in ("old", "new")]
    is_statement = source.key_before(span) in (";", "begin", "then", "else", "loop")
    if not uses or not is_statement or any(t.name in CIPHER_FUNCTIONS for t in piece.tokens):
        return
    values = (queries.names.quote(each.row.name, each.target.new_column) for each in uses)
    test = " OR ".join(dict.fromkeys(map(does_not_open, values)))
    has_column = _HAS_COLUMN.format(literal(uses[0].target.column))
    kept = until_the_drop.mark(f"{source.text[span[0] : span[1]].decode()};")
    source.insert(span[0], f"IF ({test})\n      AND {has_column} THEN\n      {kept}\n    ELSE ")
    end = next(each.end for each in source.tokens if each.start >= span[1])
    source.insert(end, " END IF;")


def _is_affected(piece: Piece, names: Names) -> bool:
    return any(t.name in names.legacy_columns or t.name in CIPHER_FUNCTIONS for t in piece.tokens)


def _declared(queries: Queries, name: str, kind: Tokens) -> Range:
    words = [each.name for each in kind if each.name]
    if words[:2] == ["alias", "for"]:
        return replace(queries.variables.get(words[-1], Range(name)), name=name)
    if words[-1:] == ["type"] and len(words) > 2:
        row = queries.names.of_table("", words[:-2], queries.path)
        if (
            (target := row.targets.get(words[-2]))
            and target.source.is_in_the_clear
            and not row.doubt
        ):
            last = next(each for each in reversed(kind) if each.key == "type")
            queries.source.replace((kind[0].start, last.end), target.column_type)
        elif target:
            queries.source.doubt(kind[0].start, f"it takes a variable's type from {target}")
        return Range(name, ())
    table = words[:-1] if words[-1:] == ["rowtype"] else words
    return queries.names.of_table(name, table or [""], queries.path)


def _doubt_strings(queries: Queries, is_dynamic: bool) -> None:
    """A column's name in a string may be dynamic SQL, or a key of a row that was made JSON."""
    source = queries.source
    targets: dict[str, Target] = {each.column: each for each in queries.names.targets}
    for before, token in zip(source.tokens, source.tokens[1:], strict=False):
        if before.key in ("->", "->>") and token.string in targets:
            if any(token.string in row.targets for row in queries.variables.values()):
                source.doubt(token.start, f"it may take {targets[token.string]} from a row by name")
        elif is_dynamic and _mention(token.string, {*targets, *CIPHER_FUNCTIONS}):
            source.doubt(token.start, "it may use a migrated column in dynamic SQL")
        elif source.edits and before.key == "." and _is_named_after_call(source, token):
            source.doubt(token.start, "it uses a column that is named after a call: name it")


def _is_named_after_call(source: Source, token: Token) -> bool:
    if token.name not in CIPHER_FUNCTIONS:
        return False
    return [each.key for each in source.tokens_from(token.start)[1:2]] != ["("]
