"""The conditions that a step waits for. All but `converted` are cheap enough to watch."""

from aegis_migrate.database.connection import Database
from aegis_migrate.engine import runs
from aegis_migrate.engine.jobs.fill import Fill
from aegis_migrate.migration.overrides import Gate
from aegis_migrate.playbook import durations
from aegis_migrate.playbook.model import Cutover
from aegis_migrate.schema import clocks, uniqueness
from aegis_migrate.schema.state import State
from aegis_migrate.wording import counted


def soak_seconds_left(db: Database, state: State, cutover: Cutover) -> float:
    elapsed = db.value("SELECT extract(epoch FROM clock_timestamp() - $1)::float8", state.since)
    return max(0.0, cutover.soak - float(elapsed))


def soak(db: Database, state: State, cutover: Cutover) -> Gate:
    left, whole = soak_seconds_left(db, state, cutover), durations.show(cutover.soak)
    if left:
        return Gate("soak", False, f"{durations.show(left)} of the {whole} soak are left", "Wait.")
    return Gate("soak", True, f"the {whole} soak is over")


def _latest_write(db: Database, state: State, side: str) -> tuple[float, str] | None:
    """How many seconds ago, and to which column."""
    ages = [
        (age, str(target))
        for target in state.targets
        if (age := clocks.seconds_since_write(db, target, side)) is not None
    ]
    return min(ages, default=None)


def quiet(db: Database, state: State, cutover: Cutover) -> Gate:
    if (latest := _latest_write(db, state, "legacy")) is None:
        return Gate("quiet", True, "the application has not written the legacy column alone")
    age, column = latest
    return Gate(
        "quiet",
        age >= cutover.quiet,
        f"the application wrote {column} alone {durations.show(age)} ago",
        f"Deploy the version that writes {state.mode.new_version_writes}, then wait "
        f"{durations.show(cutover.quiet)} (`quiet`).",
    )


def new_writes(db: Database, state: State, cutover: Cutover) -> Gate:
    what = state.mode.new_version_writes
    if (latest := _latest_write(db, state, "new")) is None:
        return Gate("new-writes", True, f"the application has not written {what}")
    age, column = latest
    return Gate(
        "new-writes",
        age >= cutover.quiet,
        f"the application wrote {what} of {column} {durations.show(age)} ago",
        "After this rollback such writes fail. Deploy the old version again, then wait "
        f"{durations.show(cutover.quiet)} (`quiet`).",
    )


def saves_both(db: Database, state: State, cutover: Cutover) -> Gate:
    """Once the column is open, a stale value that such a model saves would count as a write."""
    if (latest := _latest_write(db, state, clocks.BOTH)) is None:
        return Gate("saves-both", True, "no UPDATE has named both columns")
    age, column = latest
    return Gate(
        "saves-both",
        age >= cutover.quiet,
        f"an UPDATE named both {column} and its new column {durations.show(age)} ago",
        "A model maps every column, and saves them all. Hide the new column from the old "
        f"application, wait {durations.show(cutover.quiet)} (`quiet`), and run the command again.",
    )


def both_columns(db: Database, state: State, cutover: Cutover) -> Gate:
    """In application mode: whether its latest write was of both columns."""
    both, alone = _latest_write(db, state, "new"), _latest_write(db, state, "legacy")
    is_open = both is not None and (alone is None or both[0] < alone[0])
    remedy = "Deploy the version that writes both."
    return Gate("both-columns", is_open, new_writes(db, state, cutover).detail, remedy)


def unique(db: Database, state: State) -> Gate:
    """The flip relies on our index, and the drop takes the user's own UNIQUE along."""
    if keys := uniqueness.lapsed_keys(db, state):
        detail = f"the key {keys[0]} has a new lookup key, so a duplicate may have got in"
        remedy = f"Run `aegis-migrate {uniqueness.reencrypt(keys[0])}`."
        return Gate("unique", False, detail, remedy)
    return Gate("unique", True, "no rotation of a lookup key has let a duplicate in")


def converted(db: Database, state: State) -> Gate:
    """Reads the whole table."""
    counts, _ = runs.sweep(db, Fill(state.name, state.targets))
    rejected = sum(count.rejected for count in counts.values())
    if untried := sum(count.pending for count in counts.values()):
        remedy = f"{state.mode.why_rows_stay_unfilled} Run `aegis-migrate backfill` again.".strip()
        lacking = counted(untried + rejected, "row has", "rows have")
        return Gate("converted", False, f"{lacking} no AEGIS value", remedy)
    if rejected:
        remedy = "`aegis-migrate rejects` lists them, and says how to go on."
        lacking = counted(rejected, "rejected row has", "rejected rows have")
        return Gate("converted", False, f"{lacking} no AEGIS value", remedy)
    return Gate("converted", True, "every row has its AEGIS value")
