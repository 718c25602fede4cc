"""Each call gives on AegisType what it gives on ordinary twin columns, or a named refusal."""

import re
import time
from datetime import UTC, datetime
from functools import cache
from itertools import product

import pytest
import sqlalchemy as sa
from sqlalchemy import orm

from aegis_migrate.integrations import AegisMigrateError, _watch
from aegis_migrate.integrations.sqlalchemy import AegisType, prepare_schema, use_playbook
from aegis_migrate.migration import proof
from applications.sqlalchemy_calls import CALLS, EXTRA, ONLY_PLAIN, PERSON, TENANT_CALLS
from applications.sqlalchemy_uses import url_of, watch_for_secrets
from support.ledger import PASSPHRASE

pytestmark = pytest.mark.slow
PLAIN = {"legacy.form": "plain", "legacy.secret": None}
CHEAP = {"legacy.options": "s2k-count=1024"}
UNIQUE = {"email": True, "token": ["team"]}
SESSION = {"options": "-c TimeZone=America/New_York"}  # it must change no value and no tag
PHASES = {"trigger": (3, 4, 5), "application": (2, 4, 5)}


@pytest.fixture(autouse=True)
def quick_flags(monkeypatch):
    monkeypatch.setattr(_watch, "REFRESH", 0.1)
    monkeypatch.setattr(_watch, "FRESH", 0.2)
    monkeypatch.setattr(proof, "APPLICATION_GRACE_SECONDS", 0.4)


def model_of(table, kinds, is_sealed):
    class Base(orm.DeclarativeBase):
        pass

    fields = {
        name: orm.mapped_column(f"{name}_aegis", AegisType(name, kind.type))
        if is_sealed
        else orm.mapped_column(kind.type)
        for name, kind in kinds.items()
    }
    fields |= {
        "__tablename__": table,
        "id": orm.mapped_column(sa.Integer, sa.Identity(start=20), primary_key=True),
        "team": orm.mapped_column(sa.Integer),
        "note": orm.mapped_column(sa.Text),
        "sealed": staticmethod(lambda seal, value, key: seal(value, key) if is_sealed else value),
        "like_listed": staticmethod(
            lambda column, value: (
                column.lookup(value) if is_sealed else sa.func.lower(column) == sa.func.lower(value)
            )
        ),
    }
    if "email" in kinds:
        email = "email_aegis" if is_sealed else "email"
        fields["__table_args__"] = (sa.UniqueConstraint(email, name=f"{table}_email"),)
    return type(table, (Base,), fields)


def fill(session, model, kinds, order=(0, 1, 2)):
    rows = [{name: kind.values[n] for name, kind in kinds.items()} for n in order]
    for id, row in enumerate([*rows, {}], 1):
        session.execute(
            sa.insert(model), row | {"id": id, "team": 2 - id % 2, "note": f"note {id}"}
        )


def create(engine, table, kinds, source=None, order=(0, 1, 2)):
    """Makes and fills a table as the old version has it."""
    model = model_of(table, kinds, False)
    with orm.Session(engine) as session, session.begin():
        model.metadata.create_all(session.connection())
        fill(session, model, kinds, order)
        run = session.connection().exec_driver_sql
        if source != "pgcrypto":
            if "token" in kinds:
                run(f"CREATE UNIQUE INDEX ON {table} (team, token)")
            return
        run(f"ALTER TABLE {table} DROP CONSTRAINT IF EXISTS {table}_email")
        for name in kinds:
            call = f"_bytea({name}" if is_binary(name) else f"({name}::text"
            sealed = f"pgp_sym_encrypt{call}, '{PASSPHRASE}', 's2k-count=1024')"
            run(f"ALTER TABLE {table} ALTER {name} TYPE bytea USING {sealed}")


def is_binary(name):
    return name in ("blob", "pickled")


def listed(table, kinds, source):
    for name, kind in kinds.items():
        form = CHEAP | {"legacy.form": "pgp_sym" + "_bytea" * is_binary(name)}
        column = {"table": table, "column": name, "key": name, "lookup": kind.lookup}
        yield column | (form if source == "pgcrypto" else PLAIN) | {"unique": UNIQUE.get(name)}


def outcome(engine, model, call):
    """What the call gives and leaves, with the type of each value, or else its error."""
    with orm.Session(engine) as session:
        try:
            made = call(model)
            result = session.execute(made) if isinstance(made, sa.Executable) else made(session)
            if isinstance(result, sa.Result):
                result = list(result) if getattr(result._metadata, "returns_rows", 1) else None
            session.flush()
            if session.scalar(sa.select(sa.func.txid_current_if_assigned())) is None:
                return typed([result])
            rows = session.execute(sa.select(model.__table__).order_by(model.id)).mappings()
            # An identity gives no number twice.
            rows = [{**row, "id": min(row["id"], 20)} for row in rows]
            return typed([result, [list(row.values()) for row in rows]])
        except Exception as error:
            return error


def typed(value):
    if isinstance(value, list | tuple | sa.Row):
        return list(map(typed, value))
    if isinstance(value, datetime) and value.tzinfo:  # Python's == fails where the clocks change
        value = value.astimezone(UTC)
    return type(value), value


def difference(ours, twins, expected, places=()):
    refusal = next((expected[each] for each in places if each in expected), None)
    if isinstance(ours, AegisMigrateError) and re.search(r"secret( [a-d]|$|\W\W)", str(ours)):
        return f"the error shows a value: {ours}"
    if not isinstance(twins, sa.exc.DBAPIError if expected.get("fails") else list):
        is_right = False
    elif refusal:
        is_right = isinstance(ours, AegisMigrateError) and re.search(refusal, str(ours))
    elif expected.get("fails"):
        is_right = isinstance(ours, AegisMigrateError | sa.exc.DBAPIError)
    else:
        is_right = ours == twins
    while isinstance(ours, list) and isinstance(twins, list) and len(ours) == len(twins):
        pairs = zip(ours, twins, strict=True)
        ours, twins = next(((one, other) for one, other in pairs if one != other), (None, None))
    return None if is_right else f"{ours!r:.500}, and the twin {twins!r:.300}"


def line_of(call):
    return f"line {call.__code__.co_firstlineno} {(call.__defaults__ or [''])[0]}"


def advance(project, phase):
    project.to(phase)
    time.sleep(_watch.FRESH)


@pytest.fixture
def engine(project):
    project.db.conn.execute(
        "CREATE EXTENSION citext; CREATE EXTENSION hstore; CREATE COLLATION anycase"
        " (provider = icu, locale = 'und-u-ks-level2', deterministic = false)"
    )
    engine = sa.create_engine(url_of(project.db), connect_args=SESSION)
    yield engine
    engine.dispose()


def write_playbook(project, engine, mode, columns):
    root = {"file": str(project.folder / "root.key")}
    project.write(*columns, root=root, dual_write=mode, accept=["few-values"])
    use_playbook(engine, project.playbook)


@pytest.mark.parametrize(
    "source", ["plain", pytest.param("pgcrypto", marks=pytest.mark.soak), "fresh"]
)
@pytest.mark.parametrize("mode", PHASES)
def test_each_call(project, engine, mode, source):
    kinds, extra = dict(PERSON), f"extra_{mode}"
    if source != "plain":
        kinds["code"] = kinds["code"]._replace(type=sa.Text())
    ours, twin = model_of("person", kinds, True), model_of("twin", kinds, False)
    ours.extra = cache(lambda name: model_of(extra, {name: EXTRA[name]}, True))
    twin.extra = cache(lambda name: model_of("twin_extra", {name: EXTRA[name]}, False))
    create(engine, "twin", kinds)
    create(engine, "twin_extra", EXTRA)
    calls = [each for each in CALLS if source == "plain" or ONLY_PLAIN not in each[1]]
    calls = [(*each, outcome(engine, twin, each[0])) for each in calls]
    if sa.__version__.startswith("2.0."):  # there a few fail on ordinary columns, or cut text short
        calls = [each for each in calls if isinstance(each[2], list) != ("fails" in each[1])]
    engine.dispose()
    columns = [*listed("person", kinds, source), *listed(extra, EXTRA, source)]
    write_playbook(project, engine, mode, columns)
    if source == "fresh":
        has_extra = mode == "trigger"
        tables = {ours: kinds, model_of(extra, EXTRA, has_extra): EXTRA if has_extra else None}
        with engine.begin() as connection:
            for model in tables:
                model.metadata.create_all(connection)
            prepare_schema(connection, project.playbook)
        with orm.Session(engine) as session, session.begin():
            for model in filter(tables.get, tables):
                fill(session, model, tables[model])
    else:
        create(engine, "person", kinds, source)
        create(engine, extra, EXTRA, source)
    leaks = watch_for_secrets(engine) if mode == "application" and source != "plain" else []

    wrong = {}
    for phase in ["final"] if source == "fresh" else PHASES[mode]:
        if source != "fresh":
            advance(project, phase)
        places = (f"{mode} {phase}", f"{mode} {source}", mode)
        for call, expected, theirs in calls:
            if found := difference(outcome(engine, ours, call), theirs, expected, places):
                wrong.setdefault(line_of(call), f"{line_of(call)}, phase {phase}: {found}")
    assert not wrong, "\n".join(wrong.values())
    assert not [each for each in leaks if "person.note IN" not in each]  # those ask for it


@pytest.mark.parametrize("mode", PHASES)
def test_a_schema_for_each_tenant(project, engine, mode):
    kinds = {name: PERSON[name] for name in ("email", "age", "blob")}
    ours, twin = model_of("person", kinds, True), model_of("twin", kinds, False)
    tenants, path = {"north": (0, 1, 2), "south": (2, 0, 1)}, ["public"]
    # Both tenants share the engine's connections and its compiled statements.
    sa.event.listen(
        engine, "begin", lambda it: it.exec_driver_sql(f"SET LOCAL search_path = {path[0]}, public")
    )
    for path[0], order in tenants.items():
        project.db.conn.execute(f"CREATE SCHEMA {path[0]}")
        create(engine, "twin", kinds, order=order)
        create(engine, "person", kinds, "pgcrypto", order)
    columns = [each for name in tenants for each in listed(f"{name}.person", kinds, "pgcrypto")]
    write_playbook(project, engine, mode, columns)

    for phase in PHASES[mode]:
        if (mode, phase) == ("trigger", 5):  # the gate can't tell whose table a statement meant
            project.run("drop", "--rehearse", "--yes")
        advance(project, phase)
        calls = TENANT_CALLS[:-1] if phase == 2 else TENANT_CALLS  # the upsert needs the flip
        for is_translated, call, tenant in product((False, True), calls, tenants):
            path[0], chosen = "public" if is_translated else tenant, engine
            if is_translated:
                chosen = engine.execution_options(schema_translate_map={None: tenant})
            found = difference(outcome(chosen, ours, call), outcome(chosen, twin, call), {})
            assert not found, f"{line_of(call)}, {tenant}, {is_translated}, phase {phase}: {found}"


@pytest.mark.parametrize("mode", PHASES)
def test_a_long_list_is_one_statement_that_uses_the_index(project, engine, mode):
    kinds = {name: PERSON[name] for name in ("email", "score")}
    model = model_of("person", kinds, True)
    create(engine, "person", kinds, "plain")
    project.db.conn.execute(
        "INSERT INTO person (id, email, score, note)"
        " SELECT n, 'user ' || n, n, repeat('x', 300) FROM generate_series(100, 30000) n"
    )
    write_playbook(project, engine, mode, listed("person", kinds, "plain"))
    wanted, plans = list(range(100, 20100, 20)), []

    def explain(_connection, cursor, sql, parameters, *_):
        plans.append(str(cursor.execute(f"EXPLAIN {sql}", parameters).fetchall()))

    for phase in (4, 5):
        advance(project, phase)
        project.db.conn.execute("ANALYZE person")
        for column, values in ((model.email, [f"user {n}" for n in wanted]), (model.score, wanted)):
            with engine.connect() as connection:
                connection.execute(sa.select(model.id).where(column.in_(values[:1])))
                plans.clear()
                sa.event.listen(connection, "before_cursor_execute", explain)
                found = connection.scalars(sa.select(model.id).where(column.in_(values)))
                assert sorted(found) == wanted
            # Until the drop, application mode first asks for the rows that have no tag.
            assert len(plans) == (2 if (mode, phase) == ("application", 4) else 1)
            assert all(f"{column.key}_lookup" in it and "Seq Scan" not in it for it in plans), plans


def test_application_mode_refuses_a_type_whichever_is_set_up_first(project, engine):
    kinds = {"span": EXTRA["span"]}
    earlier = model_of("earlier", kinds, True)
    with pytest.raises(
        AegisMigrateError, match=f"can't convert the Interval.* of {earlier.__name__}"
    ):
        write_playbook(project, engine, "application", listed("earlier", kinds, "plain"))
    project.playbook = project.folder / "other.toml"
    write_playbook(project, engine, "application", listed("later", kinds, "plain"))
    with pytest.raises(AegisMigrateError, match=r"can't convert the Interval.* of later"):
        model_of("later", kinds, True)
