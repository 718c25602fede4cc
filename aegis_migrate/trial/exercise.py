"""Chooses the probes in phase 0, runs them after each step, and says what a failure means."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import psycopg

from aegis_migrate.checks.reader_path import Usage
from aegis_migrate.checks.usersql.statements import Statement as Seen
from aegis_migrate.database.quoting import Relation
from aegis_migrate.playbook.model import Column
from aegis_migrate.schema.target import Target
from aegis_migrate.trial import remedies, script, writes
from aegis_migrate.trial.actors import Actors
from aegis_migrate.trial.objects import ObjectProbes
from aegis_migrate.trial.private_sql import Wording
from aegis_migrate.trial.probes import (
    NEW_SQL,
    Actor,
    Kind,
    Observed,
    Probe,
    Prober,
    difference,
)
from aegis_migrate.trial.report import Report, Stage
from aegis_migrate.trial.values import Columns

_TRIGGERS = """SELECT format('trigger %I', tgname) FROM pg_trigger
    WHERE tgrelid = $1::regclass AND NOT tgisinternal AND tgname NOT LIKE '~aegis%'
    UNION SELECT format('rule %I', rulename) FROM pg_rewrite WHERE ev_class = $1::regclass
    ORDER BY 1"""
_PREPARABLE = {"select", "insert", "update", "delete", "merge", "values", "with", "table", "("}


class Exercise:
    def __init__(
        self,
        prober: Prober,
        actors: Actors,
        playbook: Mapping[Target, Column],
        wording: Wording,
        report: Report,
        server_has_key: bool,
    ) -> None:
        self._server_has_key = server_has_key
        self._prober, self._actors, self._wording, self._report = prober, actors, wording, report
        self._roles = {target: actors.listed(column.roles) for target, column in playbook.items()}
        self._probes: list[Probe] = []
        self._triggers: dict[str, tuple[Relation, list[str]]] = {}  # in phase 0, by subject

    def _listed(self, table: Relation | None = None) -> list[Actor]:
        lists = [each for t, each in self._roles.items() if table in (None, t.table)]
        return list({a.name: a for each in lists or self._roles.values() for a in each}.values())

    def _choose(self, candidates: Sequence[Probe], actors: Sequence[Actor]) -> list[Probe]:
        """A role that can't do a thing in phase 0 loses nothing. If none can, the owner tries."""

        def attempt(actor: Actor) -> Probe | psycopg.Error | None:
            fresh = (replace(each, actor=actor, expected={}) for each in candidates)
            return self._prober.first_working(fresh)

        chosen = [each for each in map(attempt, actors) if isinstance(each, Probe)]
        if not any(
            each.found_rows or each.actor.role == self._actors.owner.role for each in chosen
        ):
            if isinstance(last := attempt(self._actors.owner), Probe):
                chosen += [last] if last.found_rows or not chosen else []
            elif last and not chosen and candidates[0].kind is not Kind.FILE:
                why = f"it fails in phase 0: {self._wording.error(last)}"
                self._report.not_exercise(candidates[0].action, why)
        if chosen and all(each.should_read and not each.expected for each in chosen):
            why = "no arguments that were tried led it to a migrated table"
            self._report.not_exercise(f"part of {candidates[0].subject}", why)
        return chosen

    def add_tables_and_objects(
        self,
        tables: Sequence[Relation],
        columns: Columns,
        usages: Mapping[Target, Usage],
    ) -> None:
        """A table that is not migrated is written if it has triggers or rules."""
        prober, templates = self._prober, {}
        for table in tables:
            migrated = [values for target, values in columns.items() if target.table == table]
            triggers = prober.db.column(_TRIGGERS, table.sql)
            self._triggers[f"table {table}"] = table, triggers
            if not migrated and not triggers:
                continue
            if row := writes.template(prober.sql, table, migrated):
                templates[table] = row, migrated
            else:
                self._report.not_exercise(f"writes to {table}", "it has no row to work on")
        for table, (row, migrated) in templates.items():
            actors, owner = self._listed(table), self._actors.owner
            of_table = writes.TableProbes(prober, self._choose, row, actors, owner)
            self._probes += of_table.all(migrated, usages)
            for target in (each.target for each in migrated if each.target in usages):
                self._probes += of_table.reads(target, usages[target].read, self._roles[target])
        rows = sorted((row for row, _ in templates.values()), key=lambda row: not row.plaintexts)
        objects = ObjectProbes(prober, self._choose, self._actors, self._listed(), columns, rows)
        self._probes += [*objects.views(), *objects.functions()]

    def add_statements(self, seen: Sequence[Seen]) -> None:
        """Their parameters are not known, so they are prepared and not run."""
        for each in seen:
            statement = script.Statement(0, each.sql)
            if statement.words[0] not in _PREPARABLE:
                continue
            label = f"statement `{textwrap.shorten(self._wording.scrub(each.text), 120)}`"
            probe = Probe(Kind.SEEN, label, label, self._actors.owner, _preparing(each.sql))
            self._probes += self._choose([probe], self._actors.typed(each.role))

    def add_files(self, files: script.UserFiles, stand_ins: Mapping[str, str]) -> None:
        """A query that fails in phase 0 is taken for the new version's."""
        for path, statements in files.queries.items():
            earlier: list[str] = []
            for statement in statements:
                label, sql = f"{path}, line {statement.line}", statement.with_roles(stand_ins)
                probe = Probe(Kind.FILE, label, label, self._actors.owner, sql, earlier=[*earlier])
                if statement.has_parameters:
                    probe = replace(probe, sql=_preparing(sql))
                elif (
                    statement.words[0] != "select"
                    or "set_config" in sql
                    or "into" in statement.words
                ):
                    earlier.append(sql)
                actors = self._listed() or [self._actors.owner]
                new = [replace(probe, actor=a, phases=NEW_SQL, expected={}) for a in actors]
                self._probes += self._choose([probe], actors) or new

    def settle(self) -> None:
        """Call it once the rows are in another order, so that nothing hangs on their order."""
        for probe in [each for each in self._probes if 0 in each.phases]:
            if not self._prober.settle(probe):
                self._report.not_exercise(probe.action, "it works only sometimes in phase 0")
                self._probes.remove(probe)
        self._report.exercised = [str(each) for each in self._probes]

    def forget_failing(self, phase: int) -> None:
        """For when objects were removed from the copy, and are reported already."""
        gone = (psycopg.errors.UndefinedTable, psycopg.errors.UndefinedFunction)
        kept = [p for p in self._probes if p.kind is Kind.READER or phase not in p.phases]
        self._probes = [
            p for p in self._probes if p in kept or not isinstance(self._prober.run(p), gone)
        ]

    def run(self, stage: Stage) -> None:
        self._wording.learn_names(self._prober.db)
        due = [probe for probe in self._probes if stage.phase in probe.phases]
        for probe, what, error, remedy in list(self._failures(due, stage)):
            self._probes.remove(probe)
            fitting = remedy if self._server_has_key else remedies.without_key(remedy)
            self._report.fail(stage, what, error, fitting, str(probe))

    def _failures(self, due: list[Probe], stage: Stage) -> Iterator[tuple[Probe, str, str, str]]:
        wording, report = self._wording, self._report
        outcomes = {probe: self._prober.run(probe) for probe in due}
        # Phase 0 does not show which roles a new query is meant for, so one is enough.
        has_worked = {p.subject for p, outcome in outcomes.items() if isinstance(outcome, dict)}
        for probe, outcome in outcomes.items():
            is_new_query = probe.kind is Kind.FILE and 0 not in probe.phases
            if isinstance(outcome, dict):
                if found := self._difference(probe, outcome):
                    remedy = remedies.for_difference(probe, found)
                    yield probe, self._named(probe), f"it {found}", remedy
            elif probe.kind is Kind.SEEN and stage.phase == 5:
                report.to_retire += [probe.subject] * (probe.subject not in report.to_retire)
            elif self._prober.db.value(f"SELECT {probe.finder} IS NULL"):
                report.not_exercise(f"{probe.subject}, from {stage} on", "a --sql file drops it")
                self._probes.remove(probe)
            elif not (is_new_query and probe.subject in has_worked):
                what = wording.function(outcome) or self._named(probe)
                yield probe, what, wording.error(outcome), remedies.for_error(probe, outcome, stage)

    def _difference(self, probe: Probe, outcome: Observed) -> str:
        if probe.kind is Kind.READER and not probe.expected:
            probe.expected.update(outcome)
        found = difference(probe.expected, outcome)
        if found and probe.subject in self._triggers:
            table, before = self._triggers[probe.subject]
            if not set(before) <= set(self._prober.db.column(_TRIGGERS, table.sql)):
                # A trigger was dropped on purpose, and what it wrote is not missed.
                written = {k: v for k, v in probe.expected.items() if outcome.get(k)}
                return difference(written, outcome)
        return found

    def _named(self, probe: Probe) -> str:
        triggers = self._triggers[probe.subject][1] if probe.subject in self._triggers else []
        return probe.subject + (f", with {', '.join(triggers)}" if triggers else "")


def _preparing(sql: str) -> str:
    return f"PREPARE trial_statement AS {sql}\n; DEALLOCATE trial_statement"
