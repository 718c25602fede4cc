"""Whether a column's lookup finds all that the application's old search found."""

from collections.abc import Iterator, Sequence

from aegis_migrate.checks.finding import Finding
from aegis_migrate.database import catalog, plain
from aegis_migrate.database.connection import Database
from aegis_migrate.schema import equality
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target


def findings(
    db: Database, state: State, target: Target, all_targets: Sequence[Target]
) -> Iterator[Finding]:
    """A migration that has begun may finish its back-fill, which one remedy needs."""
    if not target.lookup or state.new_is_master:
        return
    facts = catalog.column(db, target.table, target.legacy_column) if target.has_rules else None
    has, collation = equality.in_use(db, target), facts.collation if facts else None
    yield from of_lookup(db, target, collation, has, all_targets, is_under_way=state.has_begun)


def of_lookup(
    db: Database,
    target: Target,
    collation: str | None,
    has: set[str],
    all_targets: Sequence[Target],
    is_under_way: bool = False,
) -> Iterator[Finding]:
    """`has` are the normalisers that its tags may have."""
    assert target.lookup
    kind, phase = target.plaintext_type, 4 if is_under_way else 1
    first = "Run `aegis-migrate rollback --to 0`, and name a new `key`. " * is_under_way
    if why := equality.obstacle(db, kind, collation, target.lookup):
        other = "exact" if target.lookup == "caseless" else "caseless"
        fits = not equality.obstacle(db, kind, collation, other)
        edit = f'Write lookup = "{other}".' if fits else "Take `lookup` and `unique` out."
        message = f"The lookup of {target} would miss rows that `=` finds: {why}."
        yield Finding.of("lookup-type", target, message, first + edit, phase)
    elif target.lookup == "exact":
        yield from _numbers(db, target, has, all_targets, first, phase)
    elif target.is_text and equality.is_string(plain.base_type(db, kind)):
        yield from _letters(db, target, has, equality.collation_of(db, kind, collation)[0], phase)


def _numbers(
    db: Database,
    target: Target,
    has: set[str],
    all_targets: Sequence[Target],
    first: str,
    phase: int,
) -> Iterator[Finding]:
    """1.5 and 1.50 need one tag in a column of numbers, and two in any other."""
    wanted = equality.wanted_by(db, target)
    by_type = {each.plaintext_type: each for each in all_targets if each.key == target.key}
    sharing = {equality.wanted_by(db, each) for each in by_type.values()}
    if has == {wanted} and (wanted == "exact" or sharing == {wanted}):
        return
    needs = "takes 1.5 and 1.50 for equal" if wanted == "number" else "tells 1.5 from 1.50"
    remedy = f"{first}Give the column a `key` of its own, with a new name."
    if sharing == {"number"}:
        remedy = f"The lookup key is of an earlier kind: {equality.HOW_TO_RENEW}."
    message = f"{target} {needs}, and the lookup of its key, {target.key}, does not."
    yield Finding.of("lookup-type", target, message, remedy, phase)


def _letters(
    db: Database, target: Target, has: set[str], collation: str, phase: int
) -> Iterator[Finding]:
    """The value that is searched for is lowered under the database's own collation."""
    for foldings in ({equality.NEWEST_FOLDING}, has):
        for each in dict.fromkeys((collation, equality.DEFAULT_COLLATION)):
            if not (missed := equality.missed_letter(db, foldings, "lower", each)):
                continue
            message = f"For {target}, {missed}. The lookup does not, so it misses such rows."
            if foldings == {equality.NEWEST_FOLDING}:
                remedy = 'Write lookup = "exact", and have the application store lower(value).'
                yield Finding.of("lookup-folding", target, message, remedy, phase)
            else:
                remedy = f"The lookup key is of an earlier kind: {equality.HOW_TO_RENEW}."
                yield Finding.of("old-folding", target, message, remedy)
            return
