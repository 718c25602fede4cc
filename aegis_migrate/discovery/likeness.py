"""Finds a column that many schemas have alike, and proposes one entry with `schemas` for them."""

import glob
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import takewhile

from aegis_migrate.ciphers.legacy import UNENCRYPTED
from aegis_migrate.database import catalog
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import Relation, shown
from aegis_migrate.discovery import proposal
from aegis_migrate.discovery.search import Sampled, Survey
from aegis_migrate.playbook.write import Section
from aegis_migrate.schema import patterns

Found = tuple[Sampled, Section]

_STEM = re.compile(r"[^\W\d_]+(?:[\W_]+|(?=\d))")  # as in tenant_acme or org42
_FEWEST_WITH_NO_STEM = 3


def completed(db: Database, survey: Survey, found: Sequence[Found]) -> list[Found]:
    """Gives like columns one form and their pattern, also where a tenant has too few values."""
    result = {(each.table, each.column): (each, section) for each, section in found}
    tables = patterns.tables_named(db, {each.table.name for each, _ in found})
    schemas = db.column("SELECT nspname::text FROM pg_namespace")
    for name, column in dict.fromkeys((each.table.name, each.column) for each, _ in found):
        peers = [table for table in tables if table.name == name and column in tables[table]]
        own = {table: result[table, column][1] for table in peers if (table, column) in result}
        if len(peers) < 2 or not own:
            continue
        first = _most_typical(own)
        model, kind = own[first], _type(db, first, column)
        like = [
            table
            for table in peers
            if _type(db, table, column) == kind and _fits(db, survey, table, column, own, model)
        ]
        if not (like := _family(like)) or not (seen := [own[t] for t in like if t in own]):
            continue
        model = _covering(model, seen)
        model.schemas = _pattern([t.schema for t in like], [t.schema for t in peers], schemas)
        if model.schemas:
            model.evidence = f"{len(like)} schemas have it alike. In {first}, {model.evidence}"
        for table in like:
            sampled = result[table, column][0] if table in own else survey.columns[table, column][0]
            section = replace(deepcopy(model), table=str(table))
            if model.schemas:
                section.table = shown(name)
            elif table in own and own[table].is_confirmed == model.is_confirmed:
                section = own[table]
            else:
                section.evidence, section.notes = f"it is like {first}.{shown(column)}", []
            if table == like[0] and not model.schemas:
                others = ", ".join([str(each) for each in peers if each not in like][:3])
                section.notes.append(f"No pattern fits its like schemas and leaves out {others}.")
            result[table, column] = sampled, section
            survey.passed_over = [e for e in survey.passed_over if not e.startswith(f"{sampled}:")]
    return list(result.values())


def _type(db: Database, table: Relation, column: str) -> str | None:
    facts = catalog.column(db, table, column)
    return facts.type if facts else None


def _signature(section: Section) -> tuple[object, ...]:
    """What must be equal. The rest only says what a sample happened to hold."""
    form = section.form
    cipher = form.options if form.is_raw else ""
    return (
        form.form.removesuffix("_bytea"),
        form.storage,
        form.prefix,
        form.iv,
        form.secret_by,
        cipher,
    )


def _most_typical(sections: dict[Relation, Section]) -> Relation:
    times = Counter((_signature(each), *each.secrets[:1]) for each in sections.values())

    def weight(table: Relation) -> tuple[int, ...]:
        each = sections[table]
        common = times[_signature(each), *each.secrets[:1]]
        return not each.doubt, each.is_confirmed, common, len(each.secrets)

    return max(sections, key=weight)


def _fits(
    db: Database,
    survey: Survey,
    table: Relation,
    column: str,
    sections: dict[Relation, Section],
    model: Section,
) -> bool:
    own = sections.get(table)
    if own and _signature(own) == _signature(model) and bool(own.doubt) == bool(model.doubt):
        return set(own.secrets) <= set(model.secrets)
    if model.form.is_plain or (own and own.form.is_plain) or (table, column) not in survey.columns:
        return False
    if own and own.is_confirmed and own.form.iv != model.form.iv:  # a wrong IV does not fail
        return False
    if not (values := [value for value in survey.columns[table, column][1]() if value.strip()]):
        return True
    return model.is_confirmed and proposal.opens_most(db, model, values)


def _family(like: Sequence[Relation]) -> list[Relation]:
    """Those whose schemas' names begin alike, if most do. Two with unlike names are no tenants."""
    stems = {table: found[0] for table in like if (found := _STEM.match(table.schema))}
    for stem, count in Counter(stems.values()).most_common(1):
        if count > max(1, len(like) / 2):
            return [table for table in like if stems.get(table) == stem]
    return list(like) if len(like) >= _FEWEST_WITH_NO_STEM else []


def _covering(model: Section, sections: Sequence[Section]) -> Section:
    """The model, widened to read whatever any of these samples held."""
    alike = [each for each in sections if _signature(each) == _signature(model)] or [model]
    form = replace(
        model.form,
        form=max((each.form.form for each in alike), key=len),  # the _bytea form opens both kinds
        options=Counter(each.form.options for each in alike).most_common(1)[0][0],
        unencrypted=max((each.form.unencrypted for each in alike), key=UNENCRYPTED.index),
    )
    notes = {re.sub(r"\d+", "", note): note for each in alike for note in each.notes}
    return replace(model, form=form, notes=list(notes.values()))


def _pattern(like: list[str], *among: Collection[str]) -> str:
    """The first that is exact among all schemas, or else among those with the column. Or none."""
    return next(
        (
            pattern
            for schemas in reversed(among)
            for pattern in _candidates(like)
            if {name for name in schemas if fnmatchcase(name, pattern)} == set(like)
        ),
        "",
    )


def _candidates(like: list[str]) -> Iterator[str]:
    """None ends within a word or a number, so that the next tenant's name matches too."""
    start = re.sub(r"\d.*|(?<=[\W_])[^\W_]*$", "", _shared_start(like))
    start = glob.escape(start) if all(map(_STEM.match, like)) else ""
    end = re.sub(r"^[^\W_]*", "", _shared_start([name[::-1] for name in like])[::-1])
    yield from (f"{start}*", f"{start}[0-9]*", f"{start}*{glob.escape(end)}")


def _shared_start(names: Sequence[str]) -> str:
    columns = zip(*names, strict=False)
    return "".join(each[0] for each in takewhile(lambda each: len(set(each)) == 1, columns))


def merged(found: Sequence[Found]) -> list[Section]:
    """One section for each pattern's columns, unless they need different keys or `unique`."""
    groups: dict[str, list[Found]] = {}
    for sampled, section in found:
        groups.setdefault(str(section), []).append((sampled, section))
    return [section for group in groups.values() for section in _merge(group)]


def _merge(group: Sequence[Found]) -> list[Section]:
    sections = [section for _, section in group]
    if len({each.unique for each in sections}) > 1 or len({e.key for e in sections} - {""}) > 1:
        return [replace(each, schemas="", table=str(sampled.table)) for sampled, each in group]
    searched = max(sections, key=lambda each: (each.lookup == "caseless", bool(each.lookup)))
    keyed = max(sections, key=lambda each: each.key)
    roles = list(dict.fromkeys(role for each in sections for role in each.roles))
    notes = list(dict.fromkeys(note for each in sections for note in each.role_notes))
    if any(set(each.roles) != set(roles) for each in sections):
        notes.append("The schemas share one key, so each of these gets the key of all.")
    return [
        replace(searched, key=keyed.key, key_note=keyed.key_note, roles=roles, role_notes=notes)
    ]
