"""What differs between the dual-write modes when a migration moves. One class has each mode."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

from aegis_migrate.checks.usersql import copies
from aegis_migrate.database import extension
from aegis_migrate.database.connection import Database
from aegis_migrate.migration import gates, legacy_reads, proof, rebuild, sample
from aegis_migrate.migration.dropping import Drop
from aegis_migrate.migration.overrides import Gate
from aegis_migrate.migration.parts import Builder, together
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.steps import Step
from aegis_migrate.playbook.model import Cutover, Playbook
from aegis_migrate.schema import clocks, closing, columns, state_store, triggers
from aegis_migrate.schema.facts import COPIED_INTO
from aegis_migrate.schema.modes import APPLICATION, TRIGGER
from aegis_migrate.schema.position import Event, Position
from aegis_migrate.schema.state import State
from aegis_migrate.schema.target import Target


class Strategy(ABC):
    reads_statements: bool  # whether the `readers` gate can go by pg_stat_statements
    unseen_reads: str  # what `drop` could not check
    open_sample: sample.Opener  # with code that the workers don't use
    clock_sides: Sequence[str]  # those that our triggers set from phase 1 on
    tags_every_write: bool  # before the flip too, so that none escapes our unique index

    @abstractmethod
    def setup_sql(self, db: Database) -> list[str]:
        """What the database needs before phase 1."""

    @abstractmethod
    def write_clocks(self, db: Database, targets: Sequence[Target]) -> list[int | None] | None:
        """What a write of the application changes, if such a write voids a clean verify."""

    @abstractmethod
    def write_gates(self, db: Database, state: State, cutover: Cutover) -> list[Gate]:
        """What `status` shows of the application's writes."""

    @abstractmethod
    def door(self, db: Database, state: State) -> Builder:
        """Holds a new column closed or open, as `state` has it. It locks no table."""

    @abstractmethod
    def start_dual_write(self, db: Database, installers: list[Builder]) -> list[Builder]:
        """The parts of phase 2, given those that install its triggers."""

    @abstractmethod
    def before_opening(self, session: Session) -> list[Step]:
        """Between the last filled row and the application's use of the new column."""

    @abstractmethod
    def observe_reads(self, session: Session, afresh: bool = False) -> None:
        """Remembers what the `readers` gate will compare with."""

    @abstractmethod
    def observe_copies(self, db: Database, state: State) -> None:
        """Tells our triggers which writes are not the application's own."""

    @abstractmethod
    def drop_steps(self, session: Session, drop: Drop) -> list[Step]:
        """From a proved new column to no legacy column."""

    @abstractmethod
    def before_rebuilding_rows(self, session: Session, state: State) -> tuple[list[Step], State]:
        """The steps after which no write leaves a legacy column empty, and the state then."""

    def readers_gate(self, db: Database, state: State, playbook: Playbook) -> Gate:
        return legacy_reads.gate(db, state, playbook.cutover, self.reads_statements)


class ByTrigger(Strategy):
    """pg_aegis converts each write, whichever column it names."""

    reads_statements = True
    unseen_reads = (
        "reads of the legacy column on standbys that are not listed, by jobs that did not run in "
        "the soak, or by sessions that switch tracking off"
    )
    open_sample = staticmethod(sample.open_on_server)
    clock_sides = (*clocks.SIDES, clocks.BOTH)
    tags_every_write = True

    def setup_sql(self, db: Database) -> list[str]:
        return [extension.create_sql(db)]

    def write_clocks(self, db: Database, targets: Sequence[Target]) -> None:
        return None

    def write_gates(self, db: Database, state: State, cutover: Cutover) -> list[Gate]:
        return [(gates.quiet if state.is_open else gates.saves_both)(db, state, cutover)]

    def door(self, db: Database, state: State) -> Builder:
        if state.is_open:
            return closing.open_
        return partial(closing.close_for_filling if state.activity else closing.close, db)

    def start_dual_write(self, db: Database, installers: list[Builder]) -> list[Builder]:
        return [together(partial(closing.close, db), installers[0]), *installers[1:]]

    def before_opening(self, session: Session) -> list[Step]:
        return [proof.outlast_snapshots(session)]

    def observe_reads(self, session: Session, afresh: bool = False) -> None:
        legacy_reads.observe(session.db, session.state, session.playbook.cutover, afresh)

    def observe_copies(self, db: Database, state: State) -> None:
        """pg_aegis counts only a write of one column alone, and a copy has both."""

    def drop_steps(self, session: Session, drop: Drop) -> list[Step]:
        is_rebuilding = drop.state.position is Position.REBUILDING
        checks = [drop.check_quiet()] if is_rebuilding else []
        return [*checks, drop.prepare_guards(), drop.without_waiting()]

    def before_rebuilding_rows(self, session: Session, state: State) -> tuple[list[Step], State]:
        return [], state


class ByApplication(Strategy):
    """The application seals values and follows the flags. The server has no key to check it."""

    reads_statements = False
    unseen_reads = (
        "whether anything still reads the legacy column (in application mode the application's "
        "own reads name it)"
    )
    open_sample = staticmethod(sample.open_with_c_core)
    clock_sides = clocks.SIDES
    tags_every_write = False

    def setup_sql(self, db: Database) -> list[str]:
        return []

    def write_clocks(self, db: Database, targets: Sequence[Target]) -> list[int | None]:
        return [clocks.last_write(db, target, "new") for target in targets]

    def write_gates(self, db: Database, state: State, cutover: Cutover) -> list[Gate]:
        return [gates.quiet(db, state, cutover), gates.both_columns(db, state, cutover)]

    def door(self, db: Database, state: State) -> Builder:
        return partial(triggers.function, state=state)

    def start_dual_write(self, db: Database, installers: list[Builder]) -> list[Builder]:
        """The trigger's own code holds the column closed."""
        return installers

    def before_opening(self, session: Session) -> list[Step]:
        """Its reads fall back to the legacy column, and each write names that too."""
        return []

    def observe_reads(self, session: Session, afresh: bool = False) -> None:
        """The application names the legacy column until it is told to stop, so nothing counts."""

    def observe_copies(self, db: Database, state: State) -> None:
        # The source may be in another migration.
        others = [each for each in state_store.load_all(db) if each.has_begun]
        tables = {t.table for each in others for t in columns.existing(db, each)}
        found = copies.destinations(db, tables)
        slugs = [
            t.slug for t in state.targets if {(t.table, t.column), (t.table, t.new_column)} & found
        ]
        if slugs != state.fact(COPIED_INTO):
            state_store.remember(db, state, COPIED_INTO.to(slugs))

    def drop_steps(self, session: Session, drop: Drop) -> list[Step]:
        if drop.state.is_cut_short_in(Event.DROP):
            return [drop.after_handover()]
        waiting = proof.await_application(session, "legacy", "writes the legacy column")
        return [drop.handover(), waiting, drop.after_handover()]

    def before_rebuilding_rows(self, session: Session, state: State) -> tuple[list[Step], State]:
        steps: list[Step] = []
        if state.renamed and not state.is_cut_short_in(Event.REBUILD_NAMED):
            steps += [rebuild.encrypt_most_rows(session), proof.outlast_snapshots(session)]
        if state.renamed:
            steps.append(rebuild.restore_names(session, state))
        steps.append(proof.await_application(session, "new", "writes the new column alone"))
        return steps, rebuild.with_own_names(state)


_STRATEGIES = {TRIGGER: ByTrigger(), APPLICATION: ByApplication()}


def of(state: State) -> Strategy:
    return _STRATEGIES[state.mode]
