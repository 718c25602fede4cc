"""What to do about a probe that fails, as far as its error tells."""

import psycopg
from psycopg import errors

from aegis_migrate import files
from aegis_migrate.trial import script
from aegis_migrate.trial.probes import Aspect, Kind, Probe
from aegis_migrate.trial.report import Stage
from aegis_migrate.trial.values import UNREADABLE

REWRITE = (
    "`aegis-migrate rewrite` writes the DDL for that, and lists what it leaves to you. Try both of "
    "its files with `trial --sql`."
)
_MOVE = f"In phase 3 or 4, have it read through the reader, and write the new column. {REWRITE}"
_MOVE_WITHOUT_KEY = (
    "The server has no key, so move whatever needs the plaintext into the application. What only "
    "passes the value on must name both columns from phase 2, and only the new one at the drop."
)
_BY_POSITION = (
    "It seems to rely on the number or order of a table's columns. Before `add-columns`, name the "
    "columns, in place of * or a missing column list."
)
_ASSIGNS = (
    "A trigger that assigns the legacy column must fire only when that column is written: for "
    "UPDATE OF it, and WHEN it is not NULL. `aegis-migrate plan` prints that statement if it can. "
    "A trigger that copies the column must be an AFTER trigger, and copy the new column too."
)
_TOO_EARLY = (
    "The new column is closed until the back-fill ends. Apply what writes it after phase 3, and "
    "undo that before leaving phase 3."
)
_OTHER_KEY = (
    "If the value is a copy, give its column the same `key` as its source in the playbook. "
    f"Otherwise something stores pgcrypto's output by position. {_MOVE}"
)
_MISFITS = errors.SyntaxError | errors.DatatypeMismatch | errors.InvalidFunctionDefinition


def without_key(remedy: str) -> str:
    """The same remedy in application mode, which has no reader and no `rewrite`."""
    return remedy.replace(_MOVE, _MOVE_WITHOUT_KEY)


def for_statement(statement: script.Statement, error: psycopg.Error) -> str:
    """A function's body is a string, so only its failure shows that it was pasted badly."""
    is_misread = isinstance(error, errors.SyntaxError | errors.UndefinedObject)
    return files.pasted(statement.sql, statement.line) if is_misread else ""


def for_error(probe: Probe, error: psycopg.Error, stage: Stage) -> str:
    if isinstance(error, errors.InsufficientPrivilege):
        return (
            f"Give {probe.actor.name} what the error names. For a key, put the role in "
            "`roles`; inside a SECURITY DEFINER function, put the function's owner there."
        )
    if isinstance(error, errors.ObjectNotInPrerequisiteState) and stage.phase < script.OPEN:
        return _TOO_EARLY
    if probe.kind is Kind.FILE and 0 not in probe.phases:
        return "It failed in phase 0 too, so it was taken for the new version's SQL. Correct it."
    if isinstance(error, errors.UndefinedColumn | errors.UndefinedFunction):
        if stage.is_rollback:
            return "Before this rollback, point it back at the legacy column, in an undo file."
        if stage.phase == 5:
            return f"It names the legacy column. {_MOVE}"
    if isinstance(error, errors.TriggeredActionException):
        return _ASSIGNS
    if isinstance(error, errors.ExternalRoutineInvocationException) and stage.phase == 5:
        return _OTHER_KEY  # the guard has refused it
    if isinstance(error, _MISFITS):
        return _BY_POSITION
    if stage.phase == 1:
        return f"Adding a column breaks it. {_BY_POSITION}"
    return f"Have it cope with a write that leaves the legacy column alone. {_MOVE}"


def for_difference(probe: Probe, found: str) -> str:
    if UNREADABLE in found:
        return _OTHER_KEY
    if probe.kind is Kind.WRITE and found.startswith(Aspect.PLAINTEXT.value.format("")):
        return _ASSIGNS
    if probe.kind is Kind.WRITE:
        return f"A trigger watches or copies only the legacy column, or hides an error. {_MOVE}"
    return f"It depends on the legacy column or on the columns' order, or hides an error. {_MOVE}"
