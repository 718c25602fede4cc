"""Calls that must give the same on AegisType as on ordinary columns, or else a named refusal.

Each takes the models, and gives a statement, or a function of a session. The whole table is
compared after it too.
"""

import datetime as dt
import enum
from decimal import Decimal
from ipaddress import ip_address
from typing import NamedTuple
from uuid import UUID

import sqlalchemy as sa
from sqlalchemy import func, orm, select, update
from sqlalchemy.dialects import postgresql as pg
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.ext.compiler import compiles


class Mood(enum.Enum):
    sad = 1
    fine = 2
    bright = 3


class Words(sa.TypeDecorator):
    impl = sa.String(40)
    cache_ok = True

    def process_bind_param(self, value, dialect):
        return value and " ".join(value)

    def process_result_value(self, value, dialect):
        return value and value.split()

    class comparator_factory(sa.String.Comparator):
        def has_word(self, word):
            return func.strpos(self.expr, word) > 0


class Shouted(sa.TypeDecorator):
    impl = sa.Text
    cache_ok = True

    def bind_expression(self, value):
        return func.upper(value)

    def column_expression(self, column):
        return func.lower(column)


class CIText(sa.Text):
    """For SQLAlchemy before 2.0.7."""

    __visit_name__ = "CITEXT"


compiles(CIText)(lambda *_, **__: "CITEXT")


class Kind(NamedTuple):
    type: object
    lookup: str | None
    values: tuple  # of rows 1 to 3. Row 4 holds NULL.


DAY, NOON = dt.date(1990, 3, 4), dt.datetime(2024, 7, 1, 12)
EAST = dt.timezone(dt.timedelta(hours=5, minutes=30))
MOMENT, LATER = NOON.replace(tzinfo=EAST), dt.timedelta(days=40, microseconds=500)
PERSON = {
    "email": Kind(sa.String(20), "exact", ("secret a", "secret b", "SECRET b")),
    "name": Kind(sa.Text(collation="und-x-icu"), "caseless", ("Zoe", "anna", "Ärne")),
    "nick": Kind(getattr(pg, "CITEXT", CIText)(), "caseless", ("Ann", "bob", "ANN")),
    "code": Kind(sa.CHAR(5), "exact", ("ab", "abcde", "ab")),
    "age": Kind(sa.SmallInteger(), "exact", (7, 30, 7)),
    "amount": Kind(sa.Numeric(8, 2), "exact", (Decimal("1.5"), Decimal("0.13"), 10)),
    "ratio": Kind(sa.Double(), "exact", (2.0, -0.0, 1e23)),
    "flag": Kind(sa.Boolean(), "exact", (True, False, True)),
    "born": Kind(sa.Date(), "exact", (DAY, DAY + LATER, DAY)),
    "seen": Kind(sa.DateTime(True), "exact", (MOMENT, MOMENT + LATER, MOMENT - LATER)),
    "local": Kind(pg.TIMESTAMP(precision=0), None, (NOON, NOON + LATER, NOON)),
    "clock": Kind(sa.Time(), None, (dt.time(1, 2), dt.time(1, 2, 3, 400), dt.time())),
    "token": Kind(sa.Uuid(), "exact", tuple(UUID(int=n) for n in (10, 11, 12))),
    "host": Kind(pg.INET(), "exact", ("10.0.0.1", "::ffff:1.2.3.4", "9.0.0.1/8")),
    "mood": Kind(sa.Enum(Mood), "exact", (Mood.bright, Mood.sad, Mood.fine)),
    "doc": Kind(pg.JSONB(), None, ({"bb": 1, "a": [1.5, "é"]}, {"a": [2]}, [])),
    "raw": Kind(sa.JSON(), None, ({"bb": 1, "a": None}, "text", 3)),
    "blob": Kind(sa.LargeBinary(), "exact", (b"\0\xff", b"\\x41", b"")),
    "words": Kind(Words(), "exact", (["a", "b"], ["c"], ["a", "b"])),
    "pickled": Kind(sa.PickleType(), None, ({1, 2}, (DAY,), 0)),
    "title": Kind(sa.Unicode(9, collation="anycase"), None, ("Dr", "dr", "Prof")),
    "score": Kind(sa.Integer(), "exact", (0, -(2**31), 10)),
    "big": Kind(sa.BigInteger(), None, (2**63 - 1, -1, 9)),
    "exact": Kind(sa.Numeric(), "exact", (Decimal("1.50"), Decimal("1.5"), Decimal("1e30"))),
    "price": Kind(sa.Numeric(6, 1, asdecimal=False), None, (0.25, 10.0, 9.0)),
    "single": Kind(sa.REAL(), None, (0.1, float("inf"), 1e-7)),
    "narrow": Kind(sa.Float(10), None, (0.123456789, 1.0, -3.5)),
    "alarm": Kind(sa.Time(True), None, tuple(dt.time(n, tzinfo=EAST) for n in (9, 10, 0))),
    "net": Kind(pg.CIDR(), None, ("10.0.0.0/8", "9.0.0.1", "::/0")),
    "ticket": Kind(sa.Uuid(as_uuid=False), None, tuple(str(UUID(int=n)) for n in (3, 2, 1))),
    "size": Kind(sa.Enum("s", "m", "xl", native_enum=False), None, ("s", "xl", "m")),
}
# Application mode refuses these types.
EXTRA = {
    "tags": Kind(pg.ARRAY(sa.String(3)), None, (["a", "b c"], [], ["a", None])),
    "span": Kind(sa.Interval(), None, (LATER, -LATER, dt.timedelta())),
    "ages": Kind(pg.INT4RANGE(), None, tuple(pg.Range(n, 9) for n in (1, 2, 8))),
    "card": Kind(pg.MACADDR(), None, ("08:00:2b:01:02:03", "08-00-2B-01-02-04", "0800.2b01.0205")),
    "pairs": Kind(pg.HSTORE(), None, ({"a": "1", "b": None}, {}, {"c": '"'})),
    "cash": Kind(pg.MONEY(), None, ("1.5", "$1,000", "-2")),
    "bits": Kind(pg.BIT(3), None, ("101", "000", "111")),
    "terms": Kind(pg.TSVECTOR(), None, ("b a", "c:1", "")),
    "object": Kind(pg.OID(), None, (1, 2**32 - 1, 3)),
    "days": Kind(pg.DATEMULTIRANGE(), None, ([pg.Range(DAY, None)], [pg.Range(None, DAY)], [])),
    "loud": Kind(Shouted(), None, ("a", "B", "c")),
}
# Lengths and padding are a plain column's. pgcrypto's text has neither, nor has `create_all`'s.
ONLY_PLAIN = "only on plain columns"
# Each refusal's words, by where it is expected.
NEEDS_KEY = {"application": "the server can't read it"}
COMPUTED = {"application": "the server can't (compute|read)"}
SPELT = {"application pgcrypto": "can be spelt in several ways"}
UPSERT = {"application 2": "among the `index_elements`"}
ODD_TYPE = {"application": "can't convert"}
CALLS = []


def calls(expected, *each):
    CALLS.extend((call, expected) for call in each)


def ids(model, *conditions):
    return select(model.id).where(*conditions).order_by(model.id)


def given(statement, *parameters, **options):
    return lambda session: session.execute(statement, *parameters, execution_options=options)


def changed(model, id, **values):
    def change(session):
        row = session.get(model, id)
        for name, value in values.items():
            setattr(row, name, value)
        session.flush()
        session.expire(row)
        return [getattr(row, name) for name in values]

    return change


def upsert(model, values, on, where=None, **set_):
    """`set_` and `where` may be functions of `excluded`."""
    statement = insert(model).values(values)
    excluded = statement.excluded
    set_ = {getattr(model, n): it(excluded) if callable(it) else it for n, it in set_.items()}
    on = {"constraint": on} if isinstance(on, str) else {"index_elements": on}
    return statement.on_conflict_do_update(**on, set_=set_, where=where and where(excluded))


def of(columns, attribute):
    """A column of `excluded` or of a subquery, which goes by its name in the table."""
    return columns[attribute.expression.name]


def first(model):
    return select(model.email).where(model.id == 1)


NEW = [{"id": 10, "email": "secret é"}, {"id": 11, "email": None}, {"id": 12, "email": ""}]
WANTED = sa.bindparam("wanted")
UNSYNCED = {"synchronize_session": False}

# Each type: read, tested for NULL, written one at a time and in a batch, and erased.
for name, kind in PERSON.items():
    others = ("secret c", "secret é", "") if name == "email" else kind.values  # it is unique
    rows = [{"id": 10 + n, name: value} for n, value in enumerate((*others, None))]
    calls(
        {},
        lambda P, n=name: select(getattr(P, n), getattr(P, n).is_(None)).order_by(P.id),
        lambda P, n=name, value=others[0]: changed(P, 4, **{n: value}),
        lambda P, n=name: changed(P, 1, **{n: None}),
        lambda P, n=name, rows=rows: given(insert(P).returning(getattr(P, n)), rows),
    )
    if kind.lookup:
        has_one_text = isinstance(kind.type, sa.String | sa.Integer | sa.LargeBinary | Words)
        expected = {} if has_one_text else SPELT
        if name == "exact":  # only a plain column tells the lookup that 1.5 and 1.50 are equal
            places = ("application pgcrypto", "application fresh")
            expected = dict.fromkeys(places, "can't compare as numeric")
        calls(
            {"application": "can't compare as"} if name == "nick" else expected,
            lambda P, n=name, k=kind: ids(P, getattr(P, n) == k.values[0]),
            lambda P, n=name, k=kind: ids(P, getattr(P, n).in_(k.values[1:])),
            lambda P, n=name, k=kind: ids(P, ~sa.or_(getattr(P, n).in_(k.values[:1]), P.id == 3)),
        )
    if name not in ("raw", "pickled"):
        calls(NEEDS_KEY, lambda P, n=name: select(P.id).order_by(getattr(P, n), P.id))

for name, kind in EXTRA.items():
    calls(
        ODD_TYPE,
        lambda P, n=name: select(getattr(E := P.extra(n), n)).order_by(E.id),
        lambda P, n=name, k=kind: (
            update(E := P.extra(n))
            .filter_by(id=4)
            .values({n: k.values[1]})
            .returning(getattr(E, n))
        ),
        lambda P, n=name: select(getattr(E := P.extra(n), n) == getattr(E, n)).order_by(E.id),
        lambda P, n=name, k=kind: ids(
            E := P.extra(n), getattr(E, n) == sa.literal(k.values[0], k.type)
        ),
    )

# Selecting
calls(
    {},
    lambda P: lambda session: [(it.email, it.doc) for it in session.query(P).order_by(P.id)],
    lambda P: select(orm.aliased(P).email.label("named")).order_by(sa.text("id")),
    lambda P: select(first(P).subquery()),
    lambda P: select(first(P).cte()),
    lambda P: select(first(P).scalar_subquery()),
    lambda P: select(inner := first(P).subquery()).where(inner.c[0].is_not(None)),
    lambda P: select(P.email, P.id).filter_by(id=1).distinct(),
    lambda P: sa.union_all(first(P), select(P.email).where(sa.false())),
    lambda P: sa.lambda_stmt(lambda: select(P.email).where(P.id == 1), track_on=[P]),
    lambda P: first(P).where(first(P).exists()).with_for_update(),
    lambda P: lambda session: (it := session.query(P.id, P.email)).union(it).count(),
    lambda P: select(func.count(P.email)),
    lambda P: select(P.id, P.email).group_by(P.id).having(P.email == "secret a"),
    lambda P: (
        select(P.team, func.count().filter(P.email == "secret a")).group_by("team").order_by("team")
    ),
    lambda P: select(sa.case((P.email == "secret b", 1), (P.age.in_([7]), 2))).order_by(P.id),
    lambda P: select(P.email.in_(["secret a"]), P.age != 7).order_by(P.id),
    lambda P: select(P.id, (it := orm.aliased(P)).email).join(it, it.age == 30).order_by(P.id),
    lambda P: (
        select(P.id, (it := orm.aliased(P)).age)
        .outerjoin(it, (it.id == P.id) & it.age.in_([7]))
        .order_by(P.id)
    ),
    lambda P: (
        select(P.email, P.id).where(sa.text("id = :email")).order_by(sa.text("2")).params(email=1)
    ),
    lambda P: (
        lambda session: (
            session.scalars(select(P).options(orm.defer(P.email)).filter_by(id=2)).one().email
        )
    ),
    lambda P: select((it := first(P).correlate(P).lateral()), P.id).join(it, sa.true()),
)

# Searching
calls(
    {},
    lambda P: ids(P, P.email == "SECRET b"),
    lambda P: ids(P, P.email == "a secret that is too long for it"),
    lambda P: ids(P, P.email == "secret a "),
    lambda P: ids(P, P.email != "secret b"),
    lambda P: ids(P, P.name == "zoe"),
    lambda P: ids(P, sa.literal("secret a") == P.email),
    lambda P: ids(P, ~((P.email == "secret b") | (P.id == 1))),
    lambda P: given(ids(P, P.email == WANTED), {"wanted": "secret a"}),
    lambda P: given(ids(P, ~((P.email == WANTED) | (P.id == 1))), {"wanted": None}),
    lambda P: given(ids(P, (P.email == WANTED) | (P.note == WANTED)), {"wanted": "note 4"}),
    lambda P: ids(P, P.email.in_([])),
    lambda P: ids(P, P.email.not_in([])),
    lambda P: ids(P, P.email.not_in(["secret a"]) & P.id.in_([1, 2, 4])),
    lambda P: ids(P, P.email.in_({"secret a", "x"}) | P.age.in_([30])),
    lambda P: given(
        ids(P, P.email.in_(WANTED) | P.note.in_(WANTED)), {"wanted": ["secret a", "note 2"]}
    ),
    lambda P: ids(P, P.age == sa.literal(100_000)),
    lambda P: given(ids(P, P.note.in_(WANTED) | P.email.in_(WANTED)), {"wanted": ["secret a"]}),
    lambda P: select(P.id).filter_by(email=None),
    lambda P: ids(P, P.id.in_(select(P.id).where(P.age == 7))),
    lambda P: ids(P, sa.exists().where((it := orm.aliased(P)).id == P.id + 1, it.age.in_([30]))),
    lambda P: ids(P, P.name == "Ärne"),
    lambda P: ids(P, P.words == sa.literal("a b")),
    lambda P: ids(P, P.email == sa.literal("secret a", P.email.type)),
    lambda P: select(it := P.age.in_([7]).label("it"), func.count()).group_by(it).order_by(it),
    lambda P: ids(P, P.email == sa.bindparam("it", callable_=lambda: "secret a")),
    lambda P: ids(P, P.email.in_([f"other {n}" for n in range(999)] + ["secret b"])),
    lambda P: ids(P, P.score.not_in(range(1, 1001))),
    lambda P: ids(P, P.like_listed(P.name, "zOE")),
    lambda P: ids(P, ~P.like_listed(P.name, "ANNA")),
    lambda P: given(ids(P, P.like_listed(P.nick, WANTED)), {"wanted": "aNN"}),
)
calls(
    SPELT,
    lambda P: ids(P, P.amount == Decimal("1.500")),
    lambda P: ids(P, P.amount.in_([Decimal("0.125"), Decimal("1e9"), Decimal(10)])),
    lambda P: ids(P, P.ratio == 0),
    lambda P: ids(P, P.flag == True),  # noqa: E712
    lambda P: ids(P, P.seen == MOMENT.astimezone(dt.UTC)),
    lambda P: ids(P, P.host == ip_address("::ffff:102:304")),
    lambda P: ids(P, P.host.in_(["10.0.0.1/32", "9.0.0.1"])),
)
calls(
    {"application": "needs a lookup|can't compare as|can be spelt"},
    lambda P: ids(P, P.local == NOON),
    lambda P: ids(P, P.title == "DR"),
    lambda P: ids(P, P.title.in_(["DR"])),
    lambda P: ids(P, P.doc == {"a": [2.0]}),
    lambda P: ids(P, P.nick == "aNN"),
    lambda P: ids(P, P.nick.in_(["BOB"])),
)
calls(  # Early in 2.0, SQLAlchemy makes a list of expressions of these.
    {} if isinstance(sa.column("x").in_([1, None]).right, sa.BindParameter) else NEEDS_KEY,
    lambda P: select(P.email.in_(["secret a", None])).order_by(P.id),
    lambda P: ids(P, P.email.not_in(["secret a", None])),
)
calls(
    {"application": "is not a valid smallint"},
    lambda P: ids(P, P.age == Decimal("7.0")),
    lambda P: ids(P, P.age == 7.4),
)
calls({ONLY_PLAIN: True}, lambda P: ids(P, P.code == "ab     "))

# What only a server with the key can do
calls(
    NEEDS_KEY,
    lambda P: ids(P, P.email.like("secret%")),
    lambda P: ids(P, P.nick.like("a%")),
    lambda P: ids(P, P.email.collate("anycase") == "SECRET A"),
    lambda P: ids(P, P.email == sa.literal("SECRET A", sa.Text(collation="anycase"))),
    lambda P: ids(P, P.name < "b"),
    lambda P: ids(P, P.born.between(DAY, DAY + dt.timedelta(1))),
    lambda P: ids(P, P.flag),
    lambda P: ids(P, P.words.has_word("b")),
    lambda P: ids(P, ~P.flag),
    lambda P: ids(P, P.flag.is_(True)),
    lambda P: ids(P, P.email.is_distinct_from("secret a")),
    lambda P: ids(P, P.mood > Mood.sad),
    lambda P: ids(P, P.host.op("<<")(sa.cast("10.0.0.0/8", pg.CIDR))),
    lambda P: ids(P, func.lower(P.email) == "secret b"),
    lambda P: ids(P, P.email.in_([P.note, "secret a"])),
    lambda P: ids(P, P.age.in_(select(P.age).where(P.id == 1).correlate(None))),
    lambda P: ids(P, sa.tuple_(P.email, P.mood).in_([("secret a", Mood.bright)])),
    lambda P: ids(P, P.age == sa.any_(sa.literal([30], pg.ARRAY(sa.Integer)))),
    lambda P: ids(P, (it := orm.aliased(P)).id == 1, it.age == P.age),
    lambda P: ids(P, P.doc["a"][0].as_float() == 1.5),
    lambda P: ids(P, P.doc.has_key("bb")),
    lambda P: ids(P, P.doc.contains({"a": [2]})),
    lambda P: select(P.doc["a"], P.doc["bb"].astext, P.raw["bb"], P.doc[("a", 1)]).order_by(P.id),
    lambda P: select(P.email + "!", "!" + P.email, 1 - P.age, -P.amount, P.age / 2).order_by(P.id),
    lambda P: select(P.seen - P.seen, P.born + 1, sa.extract("year", P.born)).order_by(P.id),
    lambda P: select(P.note + P.email, func.abs(P.id) + P.age, P.id / P.age).order_by(P.id),
    lambda P: select(func.length(P.blob), sa.cast(P.age, sa.Text)).order_by(P.id),
    lambda P: select(func.sum(P.amount), func.avg(P.age), func.max(P.name), func.min(P.mood)),
    lambda P: select(func.array_agg(pg.aggregate_order_by(P.born, P.id))),
    lambda P: select(func.count(P.nick.distinct()), func.count(P.age.distinct())),
    lambda P: select(func.coalesce(P.email, "none"), func.coalesce(P.age, 0)).order_by(P.id),
    lambda P: select(P.age).distinct().order_by(P.age),
    lambda P: select(func.rank().over(partition_by=P.age, order_by=P.email.desc())).order_by(P.id),
    lambda P: select(P.age, func.count()).group_by(P.age).having(P.age == 7),
    lambda P: select(P.age).group_by(P.age).having(P.age.in_([7, 30])).order_by(P.age == 7),
    lambda P: select(sa.case((it := P.age == 7, 1), else_=0)).where(it).group_by(P.age),
    lambda P: select(func.count(P.id)).group_by(P.name).having(P.like_listed(P.name, "ZOE")),
    lambda P: select(P.born.label("day"), func.count()).group_by("day").order_by("day"),
    lambda P: select(sa.union(select(P.age), select(P.age)).order_by(sa.text("1")).subquery()),
    lambda P: sa.intersect(select(P.age), select(P.age).where(P.id == 2)),
    lambda P: select(it := select(P.name).subquery()).order_by(it.c[0]),
    lambda P: select(it := select(P.email).subquery()).where(it.c[0] == "secret a"),
    lambda P: select(it := select(P.name).cte()).where(P.like_listed(it.c[0], "ZOE")),
    lambda P: (
        update(P).values(email="secret c").filter_by(id=1).returning(P.email.in_(["secret c"]))
    ),
    lambda P: update(P).values(note=P.email),
)
calls(
    ODD_TYPE,
    lambda P: select((E := P.extra("tags")).tags[1], E.tags[1:1]).order_by(E.id),
    lambda P: ids(E := P.extra("tags"), E.tags.contains(["a"]), sa.literal("a") == sa.any_(E.tags)),
    lambda P: ids(E := P.extra("ages"), E.ages.contains(1)),
    lambda P: ids(E := P.extra("span"), E.span < dt.timedelta()),
    lambda P: select((E := P.extra("pairs")).pairs["a"]).order_by(E.id),
)

# Writing
calls(
    {},
    lambda P: lambda session: session.merge(P(id=4, email="secret d")) and None,
    lambda P: lambda session: session.add_all(P(**each) for each in NEW),
    lambda P: lambda session: session.add_all(P(email=each["email"]) for each in NEW),
    lambda P: lambda session: session.delete(session.get(P, 1)),
    lambda P: lambda session: session.bulk_update_mappings(P, [{"id": 1, "email": "secret c"}]),
    lambda P: lambda session: session.bulk_save_objects([P(id=10, email="secret j")]),
    lambda P: changed(P, 3, note="another column"),
    lambda P: given(insert(P), NEW),
    lambda P: insert(P).values(NEW),
    lambda P: given(
        insert(P).returning(P.email, sort_by_parameter_order=True), [{"email": "c"}, {"email": "d"}]
    ),
    lambda P: given(update(P), [{"id": 1, "email": None}, {"id": 2, "email": "secret c"}]),
    lambda P: update(P).where(P.email == "secret b").values(email="secret c").returning(P.email),
    lambda P: update(P).where(P.age.in_([7])).values(age=8, born=DAY),
    lambda P: update(P).filter_by(id=1).values(email=sa.null(), doc=sa.null(), raw=sa.JSON.NULL),
    lambda P: update(P).filter_by(id=1).ordered_values((P.age, 1), (P.email, "secret c")),
    lambda P: given(
        update(P).where(P.id == 1, (it := orm.aliased(P)).id == P.id + 1).values(age=it.age),
        **UNSYNCED,
    ),
    lambda P: given(
        P.__table__.update()
        .where(P.email == WANTED)
        .values({P.email.expression.name: sa.bindparam("new")}),
        [{"wanted": "secret a", "new": "secret c"}, {"wanted": "secret b", "new": "secret d"}],
    ),
    lambda P: select(update(P).filter_by(id=1).values(email="secret c").returning(P.email).cte()),
    lambda P: sa.delete(P).where(P.email.in_(["secret a"])).returning(P.email),
    lambda P: changed(
        P, 1, amount=Decimal("0.125"), ratio=3, local=NOON.replace(microsecond=500_000)
    ),
    lambda P: changed(P, 1, amount=0.1 + 0.2, host=ip_address("::1"), mood="sad"),
    lambda P: changed(P, 1, seen=NOON, local=MOMENT),
    lambda P: changed(P, 1, seen=dt.datetime(2024, 11, 3, 1, 30)),  # the clocks pass it twice
)
# What the column refuses
calls(
    {"fails": True},
    lambda P: changed(P, 1, age=100_000),
    lambda P: changed(P, 1, amount=Decimal("1e6")),
    lambda P: changed(P, 1, email="secret\0"),
    lambda P: changed(P, 1, host="secret"),
    lambda P: changed(P, 1, born="secret"),
    lambda P: changed(P, 1, ratio="secret"),
)
calls(
    {"fails": True, ONLY_PLAIN: True},
    lambda P: changed(P, 1, email="a secret that is too long for it"),
    lambda P: changed(P, 1, code="secret"),
    lambda P: changed(P, 1, mood="secret"),
    lambda P: insert(P).values(id=10, email="secret a"),
)
calls(
    COMPUTED,
    lambda P: changed(P, 1, age=P.age + 1),
    lambda P: update(P).filter_by(id=1).values(email=sa.literal("secret c")),
    lambda P: update(P).values(email=P.email + "!", amount=P.amount / 3),
    lambda P: update(P).values(blob=func.sha256(P.blob)),
    lambda P: update(P).values(email=P.note, born=func.make_date(2000, 1, P.id)),
    lambda P: update(P).values(doc=P.doc.concat({"c": 1}), flag=~P.flag),
    lambda P: update(P).values(age=sa.case((P.id == 1, 1), else_=P.age)),
    lambda P: update(P).values(age=select(func.max(P.id)).scalar_subquery()),
    lambda P: insert(P).values(id=10, email=func.upper("secret c")),
    lambda P: upsert(P, {"id": 1, "age": 2}, ["id"], age=lambda it: of(it, P.age) + P.age),
)
calls(
    COMPUTED | {"trigger": "nothing tells whether"},
    lambda P: update(P).values(blob=func.sha256(b"x")),
)
calls(
    NEEDS_KEY | {"trigger": "does not seal"},
    lambda P: insert(P).from_select([P.id, P.blob], select(P.id + 10, P.blob)),
    lambda P: insert(P).from_select([P.id, P.email], select(P.id + 10, P.note)),
)

calls(
    NEEDS_KEY | {"trigger": "by a subscript"},
    lambda P: update(P).filter_by(id=1).values({P.doc["bb"]: 5}),
)

# The remedies for those
calls(
    COMPUTED,
    lambda P: (
        update(P).filter_by(id=1).values(doc=func.jsonb_set(P.doc, sa.text("'{bb}'"), P.doc["a"]))
    ),
    lambda P: insert(P).from_select(
        [P.id, P.email], select(P.id + 10, P.sealed(func.aegis_encrypt, P.note, "email"))
    ),
)

# Upserts
BOTH = [{"id": 1, "email": "secret c"}, {"id": 2, "email": None}, {"id": 4, "email": "secret d"}]
AGAIN = [{"id": 10, "email": "secret a", "age": 1}, {"id": 11, "email": "secret c", "age": 2}]
calls(
    {},
    lambda P: upsert(P, BOTH, ["id"], email=lambda it: of(it, P.email)).returning(P.email),
    lambda P: upsert(P, BOTH, ["id"], email=lambda it: func.coalesce(of(it, P.email), P.email)),
    lambda P: upsert(P, BOTH, ["id"], email=lambda it: func.coalesce(P.email, of(it, P.email))),
    lambda P: upsert(P, BOTH, [P.id], age=5, email=None, blob=b"\1", doc={"a": 1}),
    lambda P: upsert(P, BOTH, ["id"], lambda it: of(it, P.email).is_(None), note="again"),
    lambda P: upsert(P, BOTH, ["id"], lambda _: P.age.in_([7]), note="again"),
    lambda P: given(
        insert(P).on_conflict_do_update(index_elements=["id"], set_={P.age: 5}).returning(P.age),
        BOTH,
    ),
)
calls(
    UPSERT,
    lambda P: upsert(P, AGAIN, [P.email], age=lambda it: of(it, P.age)).returning(P.id, P.age),
    lambda P: upsert(P, AGAIN, [P.email.expression.name], note="again"),
    lambda P: upsert(P, AGAIN, f"{P.__table__.name}_email", note="again"),
    lambda P: insert(P).values(AGAIN).on_conflict_do_nothing(index_elements=[P.email]),
    lambda P: upsert(P, {"id": 10, "team": 1, "token": UUID(int=10)}, [P.team, P.token], age=1),
    lambda P: upsert(P, {"id": 10, "team": 2, "token": UUID(int=10)}, [P.token, "team"], age=1),
)
calls(
    NEEDS_KEY,
    lambda P: upsert(P, BOTH, ["id"], lambda it: of(it, P.email) == "secret c", note="again"),
    lambda P: upsert(
        P, {"id": 3, "blob": b""}, ["id"], lambda it: of(it, P.blob) != P.blob, note="again"
    ),
)
calls(
    {"fails": True} | dict.fromkeys(("trigger", "application"), "among the `index_elements`"),
    lambda P: upsert(P, AGAIN, [P.age], note="again"),
    lambda P: upsert(P, AGAIN, [P.token], note="again"),
)

# These run for each of two tenants, on a model with three of the columns.
TENANT_CALLS = [
    lambda P: select(P.email, P.age, P.blob).order_by(P.id),
    lambda P: ids(P, P.email == "secret a"),
    lambda P: ids(P, P.email.in_(["secret a", "SECRET b"]) | (P.blob == b"")),
    lambda P: ids(it := orm.aliased(P), it.age.in_([30])),
    lambda P: changed(P, 1, email="secret c", blob=b"\0"),
    lambda P: update(P).where(P.age == 7).values(age=8).returning(P.age),
    lambda P: given(insert(P), NEW),
    lambda P: upsert(P, AGAIN, [P.email], age=lambda it: of(it, P.age)).returning(P.id, P.age),
]
