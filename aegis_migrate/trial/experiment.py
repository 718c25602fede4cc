"""Takes a copy through the five phases and back, and exercises it after each step.

The steps are the migration's own. The checks that come before them are left out: they search SQL
text for what may break, and here it is allowed to break.
"""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import psycopg

from aegis_migrate.checks import finding, modes, preflight
from aegis_migrate.ciphers.legacy import LegacySecrets
from aegis_migrate.database import catalog, connection
from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import ROW
from aegis_migrate.errors import AegisMigrateError, GateError
from aegis_migrate.migration import rebuild, runner, steps
from aegis_migrate.migration.phases import p1_add_columns
from aegis_migrate.migration.session import Session
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.sandbox.common import without_step_logs
from aegis_migrate.schema.modes import mode_of
from aegis_migrate.schema.position import PHASE_NAMES
from aegis_migrate.schema.target import Target
from aegis_migrate.trial import (
    earlier_keys,
    loading,
    production,
    remedies,
    rows,
    scratch,
    script,
)
from aegis_migrate.trial.actors import Actors
from aegis_migrate.trial.exercise import Exercise
from aegis_migrate.trial.private_sql import PrivateSql, Wording
from aegis_migrate.trial.probes import Prober
from aegis_migrate.trial.report import Report, Stage
from aegis_migrate.trial.scratch import Scratch
from aegis_migrate.trial.values import Columns, Values
from aegis_migrate.wording import counted

log = logging.getLogger(__name__)

_STAGES = [*map(Stage, range(1, 6)), *(Stage(phase, True) for phase in range(4, -1, -1))]
_OVERRIDES = dict.fromkeys(("soak", "quiet", "readers", "new-writes"), "a trial")


def run(source: Session, scratch_dsn: str = "", sql_files: Sequence[Path] = ()) -> Report:
    began, report, files = time.monotonic(), Report(), script.read(sql_files)
    if not source.targets:
        raise GateError(
            "A trial tries a migration, and this playbook has no column to migrate.",
            "`aegis-migrate apply --dry-run` shows what it would do.",
        )
    if source.state.new_is_master or source.state.renamed or source.state.unfinished:
        raise GateError(
            f"A trial needs the legacy columns, and the migration is in {source.state}.",
            "Run it in phases 0 to 4, with no step or rehearsal under way.",
        )
    needs_aegis = mode_of(source.playbook).uses_extension
    needs_aegis |= bool(catalog.extension_schema(source.db, "pg_aegis"))
    log.info("Copying the schema and a few rows.")
    dump = production.schema(source.db, report)
    with (
        scratch.database(source.db, scratch_dsn, needs_aegis, report) as place,
        Database(place.dsn) as db,
        # The migration's warnings would read as if production were being migrated.
        without_step_logs(logging.ERROR),
    ):
        playbook = _for_the_copy(source, place)
        copy = Session(playbook, place.dsn, _OVERRIDES, roots=[place.root_key])
        experiment = _Experiment(source, copy, PrivateSql(db), place, files, report)
        experiment.load(dump)
        with copy:
            experiment.go_there_and_back()
    report.seconds = time.monotonic() - began
    return report


def _for_the_copy(source: Session, place: Scratch) -> Playbook:
    """It has no standbys, no limits and no waits, and names the roles' stand-ins."""
    playbook, user = source.playbook, source.db.value("SELECT current_user::text")
    columns = []
    for target, column in source.columns.items():
        listed = (user,) if column.roles is None else column.roles
        roles = {place.owner, *(place.stand_ins.get(role, place.owner) for role in listed)}
        named = replace(column, table=target.table.sql, schemas=None, schema=None)
        columns.append(replace(named, roles=tuple(sorted(roles))))
    return replace(
        playbook,
        columns=tuple(columns),
        # The copy has fewer rows, and no recorded statements, to confirm a legacy form with.
        accept=playbook.accept | {"empty-sample", "binary-plaintext", "convert-crlf"},
        backfill=replace(playbook.backfill, workers=1, max_rows_per_second=None, max_replica_lag=0),
        cutover=replace(playbook.cutover, soak=0, quiet=0, replicas=()),
    )


class _Experiment:
    def __init__(
        self,
        source: Session,
        copy: Session,
        sql: PrivateSql,
        place: Scratch,
        files: script.UserFiles,
        report: Report,
    ) -> None:
        self._source, self._copy, self._sql, self._place = source, copy, sql, place
        self._files, self._report, self._wording = files, report, Wording()

    def load(self, dump: Sequence[script.Statement]) -> None:
        source, report, targets = self._source, self._report, self._source.targets
        tables = {target.table for target in (*targets, *earlier_keys.targets(source))}
        self._seen = production.recent_statements(source.db, tables, report)
        code = [each.sql for each in dump if each.is_code]
        self._texts = [*code, *(each.sql for each in self._seen), *self._files.texts]
        is_under_way = source.state.has_begun
        sample = rows.sample(source.db, targets, "\n".join(self._texts), is_under_way, report)
        self._sample = earlier_keys.install(source, self._sql.db, self._place, sample)
        report.rows = sum(len(each.lines) for each in self._sample.rows)
        self._wording.learn_names(source.db)
        for statement, error in loading.load_schema(self._sql, dump, self._place.stand_ins):
            why = loading.why_not_loaded(statement, error, self._wording)
            report.not_load(statement.subject, why)
        for target in targets:
            if not self._sql.db.has_relation(target.table.schema, target.table.name):
                causes = "".join(f"\n- {what}: {why}" for what, why in report.not_loaded.items())
                raise AegisMigrateError(
                    f"The table {target.table} could not be copied. These did not load:{causes}",
                    "`aegis-migrate plan` checks the migration without a copy.",
                )
        if is_under_way:
            loading.undo_migration(self._sql, targets, report)
        loading.copy_guards(source.db, self._sql, earlier_keys.targets(source))
        loading.load_rows(self._sql, self._sample, self._wording, report)

    def go_there_and_back(self) -> None:
        self._secrets = self._find_secrets()
        log.info("Phase 0: learning what works today.")
        self._prepare({t: Values(self._copy, t, each) for t, each in self._secrets.items()})
        if not self._apply_files(Stage(0), is_undo=False):
            return
        for stage in _STAGES:
            if stage == Stage(script.OPEN - 1, True) and self._lacks_undo():
                why = "--sql gave DDL, and no file that undoes it"
                self._report.not_exercise(f"the rollback below phase {script.OPEN}", why)
                return
            log.info("%s.", str(stage).capitalize())
            if not self._reach(stage):
                self._report.not_exercise(f"{stage}, and what follows", "the trial stopped there")
                return
            self._report.stages.append(stage)
            self._prober.follow(self._copy.state)
            self._exercise.run(stage)

    def _find_secrets(self) -> Mapping[Target, LegacySecrets]:
        copy = self._copy
        found = preflight.inspect(copy.db, copy.playbook, copy.state, copy.columns, copy.keyring)
        if set(found.samples) != set(copy.targets):  # a column of a kind that can't be migrated
            finding.enforce(found.findings, 1)
        return found.secrets

    def _prepare(self, columns: Columns) -> None:
        source, sql, files, report = self._source, self._sql, self._files, self._report
        tables = [t for t in self._sample.tables if sql.db.has_relation(t.schema, t.name)]
        self._actors = Actors(source.db, self._place, columns, self._texts)
        self._prober = Prober(sql, columns, tables, self._copy.state)
        self._has_key = mode_of(source.playbook).uses_extension
        self._exercise = Exercise(
            self._prober, self._actors, source.columns, self._wording, report, self._has_key
        )
        self._tidy_rows(columns)
        usages = modes.of_playbook(source.playbook).usage(source.db, source.columns)
        self._exercise.add_tables_and_objects(tables, columns, usages)
        self._exercise.add_statements(self._seen)
        self._exercise.add_files(files, self._place.stand_ins)
        loading.load_rows(sql, self._sample, self._wording, report, reverse=True)
        self._tidy_rows(columns)
        self._exercise.settle()
        self._report.stages.append(Stage(0))

    def _tidy_rows(self, columns: Columns) -> None:
        """Takes out the rows that would be rejected, since they would stop the flip."""
        for target, values in columns.items():
            rows_of = f"FROM {target.table.sql} AS {ROW} WHERE {target.stored_bytes()}"
            stored = self._sql.db.rows(f"SELECT {values.stored_sql} {rows_of} IS NOT NULL")
            opened = {value: values.open(value, tenant) for value, tenant in stored}
            self._wording.hide([*values.every_secret, values.secrets.password])
            self._wording.hide(filter(None, opened.values()))
            self._prober.ignore_ciphertexts(v for v, plaintext in opened.items() if v != plaintext)
            if not (closed := [v for v, plaintext in opened.items() if plaintext is None]):
                continue
            if len(closed) == len(opened):
                raise GateError(
                    f"The playbook's secret opens none of the sampled values of {target}.",
                    "`aegis-migrate plan` says why.",
                )
            listed = ", ".join(f"decode('{value.hex()}', 'hex')" for value in closed)
            self._sql.attempt(f"DELETE {rows_of} IN ({listed})", **loading.NO_TRIGGERS)
            why = "they do not open, and the back-fill will reject them"
            self._report.not_load(f"{counted(len(closed), 'sampled value')} of {target}", why)
        loading.refresh_views(self._sql, self._actors.owner.settings_sql)

    def _lacks_undo(self) -> bool:
        changes = self._files.changes
        is_early = [each.phase < 2 for each in changes]
        return not all(is_early) and not any(each.is_undo for each in changes)

    def _reach(self, stage: Stage) -> bool:
        if stage.is_rollback:
            return self._apply_files(Stage(stage.phase + 1, True), True) and self._move(stage)
        if stage.phase == 5:
            self._clear_the_way()
        return self._move(stage) and self._apply_files(stage, is_undo=False)

    def _clear_the_way(self) -> None:
        found = [
            each
            for t in self._copy.targets
            for each in loading.remove_dependents(self._sql, t, self._copy.state.mode)
        ]
        for name, each in found:
            remedy = each.remedy
            is_rewritable = self._has_key and name.startswith(("view", "function"))
            if is_rewritable and "aegis-migrate rewrite" not in remedy:
                remedy += f" {remedies.REWRITE}"
            self._report.fail(Stage(5), name, each.message, remedy)
        if found:
            self._exercise.forget_failing(self._copy.state.phase)

    def _move(self, stage: Stage) -> bool:
        copy = self._copy
        command = f"rollback --to {stage.phase}" if stage.is_rollback else PHASE_NAMES[stage.phase]
        try:
            copy.retry(lambda: steps.execute(copy, self._steps(stage)))
            copy.reload()
        except GateError as error:
            self._report.fail(stage, f"`{command}`", self._wording.scrub(error.cause), error.remedy)
        except psycopg.Error as error:
            if connection.is_lost(error):
                raise
            remedy = "It would fail in production too. See `aegis-migrate plan`."
            self._report.fail(stage, f"`{command}`", self._wording.error(error), remedy)
        else:
            return True
        return False

    def _steps(self, stage: Stage) -> list[steps.Step]:
        copy = self._copy
        if stage == Stage(1):
            return p1_add_columns.forward(copy, copy.state, self._secrets)
        if not stage.is_rollback:
            return runner.FORWARD[stage.phase](copy, copy.state)
        searches_text = rebuild.check(copy).summary
        planned = runner.BACKWARD[stage.phase + 1](copy, copy.state)
        return [step for step in planned if step.summary != searches_text]

    def _apply_files(self, stage: Stage, is_undo: bool) -> bool:
        """Each file is one transaction, of the owner's."""
        for change in self._files.changes:
            if (change.phase, change.is_undo) != (stage.phase, is_undo):
                continue
            with self._sql.db.transaction():
                self._sql.run(self._actors.owner.settings_sql)
                for statement in change.statements:
                    if error := self._sql.attempt(statement.with_roles(self._place.stand_ins)):
                        self._wording.learn_names(self._sql.db)
                        what = f"{change.path}, line {statement.line}"
                        remedy = remedies.for_statement(statement, error) or "Correct it."
                        self._report.fail(stage, what, self._wording.error(error), remedy)
                        return False
        return True
