"""The demo from start to end: five phases and the way back, each with a check of every row."""

import logging
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

from aegis_migrate.migration import gates, runner, upkeep, watching
from aegis_migrate.migration.session import Session
from aegis_migrate.playbook import parse
from aegis_migrate.playbook.model import Playbook
from aegis_migrate.sandbox.demo.application import CLIENTS, NEW, OLD, Application, Query
from aegis_migrate.sandbox.demo.stage import Footprint, Stage
from aegis_migrate.sandbox.demo.tour import Exhibit, tour

log = logging.getLogger(__name__)

Watcher = Callable[[Playbook], AbstractContextManager[None]]
BEFORE, AFTER = "before", "after"


@dataclass(frozen=True)
class Outcome:
    queries: list[Query]
    seconds: dict[str, float]  # what each step took
    workers: int
    rows_filled: int
    before: Footprint
    after: Footprint
    rewritten_table_bytes: int
    wrong_rows: int
    exhibits: list[Exhibit]

    @property
    def problems(self) -> Counter[str]:
        return Counter(
            f"{q.action} during {q.stage} {q.problem}" for q in self.queries if q.problem
        )

    def median_seconds(self, stage: str, *actions: str) -> float:
        return statistics.median(
            q.seconds for q in self.queries if q.stage == stage and q.action in actions
        )


def pause_for(rows: int) -> float:
    """How long the application runs between steps. A small demo is a short one."""
    return min(1.5, max(0.1, rows / 50_000))


def play(stage: Stage, rows: int, watch: Watcher, and_back: bool) -> Outcome:
    log.info(
        "Loading %s players. Each has a profile of 240 bytes and an e-mail address under "
        "pgp_sym_encrypt, and a phone number in plaintext.",
        f"{rows:,}",
    )
    stage.load(rows)
    before = stage.footprint(OLD)
    application = Application(stage.application_dsn, stage.passphrase, stage.ledger, BEFORE)
    with Session(parse.load(stage.playbook), stage.dsn) as session:
        director = _Director(session, application, pause_for(rows), watch)
        with application:
            director.migrate()
        log.info("Stopping the application, and checking every row against what it wrote.")
        outcome = Outcome(
            queries=application.queries,
            seconds=director.seconds,
            workers=session.playbook.backfill.workers,
            rows_filled=director.rows_filled,
            before=before,
            wrong_rows=stage.wrong_rows(),
            after=stage.footprint(NEW),
            exhibits=list(tour(stage)),
            rewritten_table_bytes=stage.rewritten_table_bytes(),
        )
        if not and_back:
            return outcome
        with application:
            director.go_back()
    log.info("Stopping the application, and checking every row again, with pgcrypto.")
    return replace(outcome, wrong_rows=outcome.wrong_rows + stage.wrong_rows(OLD))


class _Director:
    def __init__(
        self, session: Session, application: Application, pause: float, watch: Watcher
    ) -> None:
        self._session = session
        self._application = application
        self._pause = pause
        self._watch = watch
        self.seconds: dict[str, float] = {}
        self.rows_filled = 0

    def migrate(self) -> None:
        session, application = self._session, self._application
        log.info("An application now reads and writes on %d connections, to the end.", CLIENTS)
        application.let_run(2 * self._pause, queries=50)
        with self._step("add-columns", "phase 1 adds three empty columns, their keys and readers"):
            runner.advance(session, 1)
        with self._step("dual-write", "phase 2 keeps each old column and its new one in step"):
            runner.advance(session, 2)
        with self._step("backfill", "phase 3 converts and indexes the rows, and opens the columns"):
            runner.advance(session, 3)
        self.rows_filled = session.db.value(
            "SELECT (details ->> 'rows')::bigint FROM aegis_migrate.history"
            " WHERE event = 'fill finished'"
        )
        with self._step("deploy", "with the back-fill done, the application uses the new columns"):
            application.deploy(NEW)
        with self._step("verify", "each old value is compared with its new one"):
            session.overrides.enforce(upkeep.verify(session).gate)
        with self._step("flip", "phase 4 switches reads to AEGIS"):
            runner.advance(session, 4)
        with self._step("rollback", "second thoughts, so reads go back to the old columns"):
            runner.roll_back(session, 3)
        with self._step("flip again", "reads come from AEGIS, and a short soak begins"):
            runner.advance(session, 4)
        log.info("The application now also finds players by e-mail, which was too slow before.")
        application.begin_searching()
        while not all(
            gate.is_open
            for gate in watching.soak_gates(session.db, session.state, session.playbook)
        ):
            application.let_run(0.1)
        with self._step("drop", "phase 5 proves the new columns complete, and drops the old ones"):
            runner.advance(session, 5)
        application.stage = AFTER
        application.let_run(self._pause, queries=100)

    def go_back(self) -> None:
        session, application = self._session, self._application
        log.info("The application runs again, and the migration goes all the way back.")
        with self._step("rebuild", "a rollback to phase 4 brings the old columns back"):
            runner.roll_back(session, 4)
        with self._step("deploy old", "the old version returns before the new columns close"):
            application.deploy(OLD)
        while not gates.new_writes(session.db, session.state, session.playbook.cutover).is_open:
            application.let_run(0.1)
        with self._step("undo the rest", "a rollback to phase 0 removes the new columns"):
            runner.roll_back(session, 0)

    @contextmanager
    def _step(self, name: str, what: str) -> Iterator[None]:
        log.info("%s: %s.", name, what)
        self._application.stage = name
        with self._watch(self._session.playbook):
            began = time.perf_counter()
            yield
            self.seconds[name] = time.perf_counter() - began
        self._application.let_run(self._pause)
