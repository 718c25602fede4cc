"""The changes that end `drop`, once the new columns are proved. Each mode picks its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from aegis_migrate.checks import drift, finding, tables
from aegis_migrate.checks.dependents import findings as dependents_of
from aegis_migrate.database.catalog import ColumnFacts
from aegis_migrate.database.indexes import Index
from aegis_migrate.errors import Stale
from aegis_migrate.migration import gates, guarding, partitions
from aegis_migrate.migration.parts import Builder, parts, together
from aegis_migrate.migration.session import Session
from aegis_migrate.migration.steps import Change, Stops, Task
from aegis_migrate.schema import (
    closing,
    columns,
    constraints,
    facts,
    reader,
    tracking,
    triggers,
    user_indexes,
)
from aegis_migrate.schema.position import Event
from aegis_migrate.schema.state import Activity, State
from aegis_migrate.schema.target import Target

_SUMMARY = "Stopping dual-write, and dropping the legacy columns."


@dataclass(frozen=True)
class Drop:
    session: Session
    state: State
    to_hand_over: Sequence[Target]  # those whose legacy column is still the master

    def check_quiet(self) -> Task:
        return Task("Checking the gates.", self._require_quiet)

    def prepare_guards(self) -> Task:
        return guarding.prepare(self.session, self._rules, anew=self.to_hand_over)

    def without_waiting(self) -> Change:
        """With a trigger that converts, no application needs to be told. The guard takes over."""
        moving = self._if_to_hand_over(self._move_attributes, self._remove_proof_if_not_null)
        taking_over = together(
            self._if_to_hand_over(partial(closing.remove_default, self.session.db)),
            self._drop,
            guarding.installer(self.session, self._rules),
        )
        change = self._first(Event.DROP, _SUMMARY, self._done, moving, taking_over)
        return replace(change, facts=[*change.facts, facts.HAS_MARKERS.to(True)])

    def handover(self) -> Change:
        handed = replace(self.state, activity=Activity.HANDOVER, writes="aegis")
        allow_null = partial(columns.allow_null_in_legacy, self.session.db, self.session.state)
        return self._first(
            Event.HANDOVER,
            "Telling the application to write only the new columns.",
            handed,
            together(
                self._if_to_hand_over(self._move_attributes, allow_null),
                constraints.remove_proof,
                triggers.main(handed, self.session.extension_schema),
            ),
        )

    def after_handover(self) -> Change:
        return Change(
            Event.DROP,
            _SUMMARY,
            self._done,
            parts(self.state.targets, triggers.remove_helpers, self._drop),
            facts=[facts.HAS_MARKERS.to(True)],
            stops=Stops.WORKERS,
            recheck=self._recheck_dependents,
        )

    def _first(self, event: Event, summary: str, after: State, *builders: Builder) -> Change:
        """The change that makes the new column the master. After it, only a rebuild goes back."""
        saved = {target.slug: each for target, each in self._legacy_columns.items()}
        kept = [facts.DROPPED_COLUMNS.to(saved)]
        if self._indexes:
            kept.append(facts.REPLACED_INDEXES.to(self._indexes))
        return Change(
            event,
            summary,
            after,
            parts(self.state.targets, *builders),
            facts=[] if self.state.new_is_master else kept,
            stops=Stops.WORKERS,
            recheck=self._recheck,
            # If it takes several transactions, some new columns are the masters after the first.
            midway=replace(self.state, activity=Activity.HANDOVER)
            if self.to_hand_over
            else self.state,
        )

    @property
    def _done(self) -> State:
        return replace(self.state, phase=5, activity=None, writes="aegis").with_names(renamed=False)

    @property
    def _drop(self) -> Builder:
        return together(
            reader.installer(self._done, self.session.extension_schema),
            triggers.remove_main,
            constraints.remove_proof,
            columns.drop_legacy,
            tracking.mark,
        )

    def _if_to_hand_over(self, *builders: Builder) -> Builder:
        return lambda target: together(*builders)(target) if target in self.to_hand_over else []

    def _remove_proof_if_not_null(self, target: Target) -> list[str]:
        """NOT NULL then says the same, and the part that drops the column has less to do."""
        found = self._legacy_columns.get(target)
        return constraints.remove_proof(target) if found and found.not_null else []

    def _move_attributes(self, target: Target) -> list[str]:
        return columns.move_attributes_to_new(self.session.db, self.session.state, target)

    @cached_property
    def _legacy_columns(self) -> dict[Target, ColumnFacts]:
        """As they were when this change was planned."""
        return self._legacy_columns_now()

    def _legacy_columns_now(self) -> dict[Target, ColumnFacts]:
        db, state = self.session.db, self.session.state
        return {
            t: found for t in self.to_hand_over if (found := columns.legacy_facts(db, state, t))
        }

    @cached_property
    def _indexes(self) -> dict[str, list[Index]]:
        """The user's indexes that lookups replace, as they were when this change was planned."""
        return self._indexes_now()

    def _indexes_now(self) -> dict[str, list[Index]]:
        return {
            target.slug: [each.index for each in user_indexes.replaced(self.session.db, target)]
            for target in self.to_hand_over
            if target.lookup
        }

    @cached_property
    def _rules(self) -> guarding.Plan:
        """As they were when this change was planned."""
        return self._rules_now()

    def _rules_now(self) -> guarding.Plan:
        of_legacy, of_sealed = guarding.of_legacy_column, guarding.of_sealed_column
        return {
            t: (of_legacy if t in self.to_hand_over else of_sealed)(self.session, t)
            for t in self.state.targets
        }

    def _recheck(self, targets: Sequence[Target]) -> None:
        session = self.session
        self._recheck_dependents(targets)
        if not session.state.new_is_master:
            self._require_quiet()
            if self._legacy_columns_now() != self._legacy_columns:
                raise Stale
            if self._indexes_now() != self._indexes or self._rules_now() != self._rules:
                raise Stale
        left = [target for target in targets if target in self.to_hand_over]
        _, unverified = partitions.verified_and_not(session.db, session.state, left)
        if unverified and "verify" not in session.overrides:
            raise Stale

    def _recheck_dependents(self, targets: Sequence[Target]) -> None:
        db, mode = self.session.db, self.state.mode
        finding.enforce([f for t in targets for f in dependents_of(db, t, mode)], 5)
        finding.enforce([f for t in targets for f in tables.legacy_default(db, t, mode)], 5)
        # The user's UNIQUE must not go unless ours stands.
        finding.enforce([f for t in targets for f in drift.missing_indexes(db, self._done, t)], 5)

    def _require_quiet(self) -> None:
        session = self.session
        session.overrides.enforce(gates.quiet(session.db, session.state, session.playbook.cutover))
