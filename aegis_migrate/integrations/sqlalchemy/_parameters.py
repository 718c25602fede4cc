"""Parameters that are made from a plaintext parameter, which itself is not sent."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import sqlalchemy as sa

from aegis_migrate.errors import UsageError
from aegis_migrate.integrations._following import Listed
from aegis_migrate.integrations._in_process import InProcess
from aegis_migrate.integrations.sqlalchemy import _internals
from aegis_migrate.integrations.sqlalchemy._following import (
    MARK,
    Execution,
    Following,
    asking,
    executing,
    schema_of,
)
from aegis_migrate.integrations.sqlalchemy._type import is_sealed


class Given:
    """One set of a statement's parameters, by name, with room for what several are made from."""

    def __init__(self, values: Mapping[str, Any], execution: Execution | None) -> None:
        self.values = values
        self.execution = execution
        self.shared: dict[object, Any] = {}


class _Withheld(sa.types.UserDefinedType[Any]):
    cache_ok = True

    def bind_processor(self, dialect: sa.Dialect) -> Any:
        return lambda _: None


class _Made(sa.types.UserDefinedType[Any]):
    """Its value is a function. SQLAlchemy has filled the columns' defaults in when that runs."""

    cache_ok = True

    def bind_processor(self, dialect: sa.Dialect) -> Any:
        return lambda make: make()


class ParameterCompiler(_internals.Compiler):
    following: Following
    bind_names: dict[sa.BindParameter[Any], str]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._columns: dict[Listed, InProcess] = {}
        self._withheld: dict[sa.BindParameter[Any], str] = {}
        self._makers: dict[str, Callable[[Given], Any]] = {}
        self.searches: dict[object, str] = {}  # the SQL of each
        super().__init__(*arguments, **options)
        if self._makers:
            # The statement may also compare the same parameter with a column that is not sealed.
            sent = self.sent()
            for bind, name in list(self.bind_names.items()):
                if bind not in sent and name in sent.values():
                    del self.bind_names[bind]

    def compiled_for(self, column: sa.ColumnClause[Any]) -> tuple[Listed, InProcess]:
        """A table's column, under the flags that this statement's SQL follows."""
        is_marked = any(str(key).startswith(MARK) for key in self.column_keys or ())
        if self.cache_key is not None and not is_marked:
            raise UsageError(
                "This connection does not follow the migration's flags.",
                "Call use_playbook on the engine that create_engine gave, before you use it.",
            )
        listed = self.following.find(column, asking(self))
        if listed not in self._columns:
            self._columns[listed] = self.following.column(listed)
            self.following.note_flags(listed)
        kind: Any = column.type
        self._columns[listed].require_key(kind.key)
        target, flags = self._columns[listed].target, self._columns[listed].flags
        if schema_of(column.table) not in (None, target.table.schema) and flags.writes != "aegis":
            raise UsageError(
                f"The playbook's flags hold for {target}, and the statement names another schema.",
                "List that schema's table in the playbook too.",
            )
        return listed, self._columns[listed]

    def running(self, listed: Listed) -> InProcess:
        """The same column as the statement runs, which may be much later, with today's secrets."""
        column = self.following.column(listed)
        column.flags = self._columns[listed].flags
        return column

    def withhold(self, bind: sa.BindParameter[Any], **options: Any) -> str:
        """Gives the name under which `Given` has the parameter's value."""
        if options.get("literal_binds"):
            raise UsageError(
                "A value for an AegisType column can't be rendered into SQL in application mode.",
                "Leave `literal_binds` out.",
            )
        if bind in self._withheld:
            return self._withheld[bind]
        if (sent := self.binds.get(bind.key)) is not None and not bind.unique:
            return self.bind_names[sent]
        withheld = _internals.with_type(bind, _Withheld())
        withheld.expanding = withheld.literal_execute = False
        super().visit_bindparam(withheld, is_upsert_set=options.get("is_upsert_set", False))
        return self._withheld.setdefault(bind, self.bind_names[withheld])

    def made(self, make: Callable[[Given], Any], **options: Any) -> str:
        """Gives the placeholder of a new parameter."""
        name = f"aegis_made_{len(self._makers)}"
        self._makers[name] = make
        options.pop("is_upsert_set", None)
        return str(super().visit_bindparam(sa.bindparam(name, None, _Made()), **options))

    def visit_bindparam(self, bindparam: Any, *arguments: Any, **options: Any) -> Any:
        if is_sealed(bindparam):
            raise UsageError(
                "In application mode, a parameter of AegisType must be assigned to its column.",
                "Write it with insert() or update(), or give the parameter another type.",
            )
        if isinstance(getattr(self.binds.get(bindparam.key), "type", None), _Withheld):
            del self.binds[bindparam.key]  # it is compared with a column that is not sealed too
        return super().visit_bindparam(bindparam, *arguments, **options)

    def bindparam_string(self, name: str, *arguments: Any, **options: Any) -> Any:
        """SQLAlchemy counts the placeholders that it makes, to number those of a batch."""
        if isinstance(getattr(self.binds.get(name), "type", None), _Withheld):
            return ""
        return super().bindparam_string(name, *arguments, **options)

    def construct_params(self, *arguments: Any, **options: Any) -> Any:
        values = super().construct_params(*arguments, **options)
        if self._columns:
            # SQLAlchemy will add the columns' defaults to these, and take out each list.
            given = Given(ChainMap(values, dict(values)), executing.get())
            values.update({name: partial(make, given) for name, make in self._makers.items()})
        return values

    def sent(self) -> dict[sa.BindParameter[Any], str]:
        names = self.bind_names.items()
        return {bind: name for bind, name in names if not isinstance(bind.type, _Withheld)}
