"""What reads and writes cost in SQL, and the room that values take."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from aegis_migrate.ciphers.envelope import CIPHERS
from aegis_migrate.sandbox.bench import lookups
from aegis_migrate.sandbox.bench.figures import Figure, Report, Target
from aegis_migrate.sandbox.bench.rig import (
    COPY,
    LEGACY,
    VALUE_BYTES,
    Rig,
    Source,
    plaintext,
    require,
    timed,
)
from aegis_migrate.sandbox.bench.scratch import SCHEMA

_PLAIN = f"{SCHEMA}.bench_plain"
_SIZES = (24, 144, 240)
_TRIGGER_ROWS = 20_000
_SINGLE_ROWS = 5_000


@dataclass(frozen=True)
class _Side:
    id: str
    encrypt: Callable[[str], str]
    decrypt: Callable[[str], str]


def run(rig: Rig, rows: int, runs: int, cases: Collection[str]) -> Report:
    report = rig.report("sql", rows, runs)
    for name, case in CASES.items():
        if name in cases:
            case(rig, report, rows, runs)
    return report


def _alone(rig: Rig, statement: str) -> tuple[float, int]:
    """Seconds with no parallel query, and the statement's first value or else its row count."""
    cursor = rig.db.connection.cursor()

    def work() -> None:
        with rig.db.transaction(max_parallel_workers_per_gather="0"):
            cursor.execute(statement)

    return timed(work), cursor.fetchall()[0][0] if cursor.description else cursor.rowcount


def _scan(rig: Rig, table: str, text: str, rows: int) -> float:
    seconds, total = _alone(rig, f"SELECT sum(octet_length({text})) FROM {table}")
    require(total == rows * VALUE_BYTES, f"a scan gave {total} bytes")
    return seconds


def _speed(rig: Rig, report: Report, rows: int, runs: int) -> None:
    rig.db.execute(
        f"CREATE UNLOGGED TABLE {_PLAIN} AS"
        f" SELECT id, {plaintext()} AS bench_text FROM generate_series(1, {rows}) id"
    )
    rig.db.execute(f"VACUUM ANALYZE {_PLAIN}")
    sides = {
        "pgcrypto": _Side("pgcrypto", rig.pgp_encrypt, rig.pgp_decrypt),
        "pgcrypto, s2k-mode=1": _Side(
            "s2k1", partial(rig.pgp_encrypt, options="s2k-mode=1"), rig.pgp_decrypt
        ),
        "AEGIS": _Side("aegis", rig.aegis_encrypt, rig.aegis_decrypt),
    }
    samples = rig.take_turns(
        {label: partial(_write_and_read, rig, side, rows) for label, side in sides.items()}, runs
    )
    for verb, target in (("insert", Target(20)), ("select", Target(100))):
        title = verb.upper()
        default, cheap, aegis = (
            report.add(
                f"{verb}_{side.id}",
                f"{title}: {label}",
                "rows/s",
                [rows / seconds[verb] for seconds in samples[label]],
            )
            for label, side in sides.items()
        )
        report.add_ratio(f"{verb}_gain", f"{title}: AEGIS / pgcrypto", "x", aegis, default, target)
        report.add_ratio(f"{verb}_gain_s2k1", f"{title}: AEGIS / s2k-mode=1", "x", aegis, cheap)
    report.notes.append(
        "INSERT ... SELECT encrypts 240-byte values into a logged table with no index, and "
        "commits. SELECT decrypts them all and sums their lengths. AEGIS goes by key name, and "
        "no query is parallel. With s2k-mode=1, pgcrypto hashes the passphrase only once."
    )


def _write_and_read(rig: Rig, side: _Side, rows: int) -> dict[str, float]:
    rig.empty_copy()
    rig.settle()
    insert, _ = _alone(
        rig, f"INSERT INTO {COPY} SELECT id, {side.encrypt('bench_text')} FROM {_PLAIN}"
    )
    rig.db.execute(f"VACUUM ANALYZE {COPY}")
    select = _scan(rig, COPY, side.decrypt(LEGACY), rows)
    wrong = rig.db.value(
        f"SELECT count(*) FROM (SELECT * FROM {COPY} LIMIT 200) sample"
        f" WHERE {side.decrypt(LEGACY)} IS DISTINCT FROM {plaintext()}"
    )
    require(not wrong, f"{wrong} values did not come back as they were written")
    return {"insert": insert, "select": select}


def _trigger(rig: Rig, report: Report, rows: int, runs: int) -> None:
    source = rig.source(min(rows, _TRIGGER_ROWS))
    ways = {"bulk": ("one statement", _insert_all), "single": ("a statement a row", _insert_each)}
    sides: dict[str, Callable[[], float]] = {
        "pgp_sym_decrypt": lambda: (
            _scan(rig, source.table, rig.pgp_decrypt(LEGACY), source.rows) / source.rows
        )
    }
    for label, insert in ways.values():
        sides[f"{label}, no trigger"] = partial(_legacy_write, rig, source, insert, 0)
        sides[f"{label}, dual-write"] = partial(_legacy_write, rig, source, insert, 2)
    samples = rig.take_turns(sides, runs)
    decrypt = report.add(
        "decrypt", "One pgp_sym_decrypt", "us", [1e6 * each for each in samples["pgp_sym_decrypt"]]
    )
    for id, (label, _) in ways.items():
        pairs = zip(samples[f"{label}, dual-write"], samples[f"{label}, no trigger"], strict=True)
        added = report.add(
            f"trigger_{id}", f"Trigger adds, {label}", "us/row", [1e6 * (a - b) for a, b in pairs]
        )
        share = "  as a share of one pgp_sym_decrypt"
        report.add_ratio(f"trigger_{id}_share", share, "%", added, decrypt, Target(at_most=60))
    report.notes.append(
        "The trigger's cost is an INSERT of ready-made pgcrypto values in phase 2, less the same "
        f"with no migration: {source.rows:,} rows in one statement, and "
        f"{min(source.rows, _SINGLE_ROWS):,} statements of one row in one transaction."
    )


def _legacy_write(
    rig: Rig, source: Source, insert: Callable[[Rig, Source], tuple[float, int]], phase: int
) -> float:
    rig.empty_copy()
    # The preflight wants a value to try the passphrase on.
    rig.db.execute(f"INSERT INTO {COPY} SELECT * FROM {source.table} LIMIT 1")
    with rig.migrating(phase):
        rig.db.execute(f"TRUNCATE {COPY}")
        rig.settle()
        seconds, rows = insert(rig, source)
    if phase:
        rig.check_copy(source, rows)
    return seconds / rows


def _insert_all(rig: Rig, source: Source) -> tuple[float, int]:
    return _alone(rig, f"INSERT INTO {COPY} (id, {LEGACY}) SELECT * FROM {source.table}")


def _insert_each(rig: Rig, source: Source) -> tuple[float, int]:
    rows = rig.db.rows(f"SELECT * FROM {source.table} WHERE id <= {_SINGLE_ROWS}")

    def work() -> None:
        with rig.db.transaction():
            for row in rows:
                rig.db.execute(f"INSERT INTO {COPY} (id, {LEGACY}) VALUES ($1, $2)", *row)

    return timed(work), len(rows)


def _sizes(rig: Rig, report: Report, rows: int, runs: int) -> None:
    formats: dict[str, Callable[[str], str]] = {
        "unencrypted": lambda text: f"convert_to({text}, 'UTF8')",
        # The count is one byte whatever its value, so these are as long as default ones.
        "pgcrypto": partial(rig.pgp_encrypt, options="s2k-count=1024"),
        **{cipher: partial(rig.aegis_encrypt, cipher=cipher) for cipher in CIPHERS},
    }
    found: dict[tuple[str, int], int] = {}
    for name, encrypt in formats.items():
        for size in _SIZES:
            rig.empty_copy()
            values = f"SELECT id, {encrypt(plaintext(size))} FROM generate_series(1, {rows}) id"
            rig.db.execute(f"INSERT INTO {COPY} {values}")
            found[name, size] = rig.db.value(f"SELECT pg_relation_size('{COPY}')")
    for (name, size), table_bytes in found.items():
        id, column = f"size_{name}_{size}", f"{size} bytes"
        title = "Table size, with a bigint beside each value"
        report.figures.append(Figure(id, name, "MB", [table_bytes / 1e6], None, title, column))
        if name in CIPHERS:
            saved = 100 * (1 - table_bytes / found["pgcrypto", size])
            title = "Room saved against pgcrypto"
            report.figures.append(Figure(f"{id}_saved", name, "%", [saved], None, title, column))


CASES: dict[str, Callable[[Rig, Report, int, int], None]] = {
    "speed": _speed,
    "trigger": _trigger,
    "size": _sizes,
    "lookup": lookups.run,
}
