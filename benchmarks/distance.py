"""The `backfill` command, next to the server and a round trip of 40 ms away from it."""

from functools import partial

from psycopg.conninfo import make_conninfo

from aegis_migrate.sandbox.bench.figures import Report
from aegis_migrate.sandbox.bench.rig import COPY, NEW, Rig, Source, require
from benchmarks import other, relay

ROUND_TRIP_SECONDS = 0.04


def measure(rig: Rig, report: Report, rows: int, runs: int) -> None:
    source = rig.source(rows)
    sides = {
        "The command, nearby": partial(_rate, rig, source, 0),
        "The command, 40 ms away": partial(_rate, rig, source, ROUND_TRIP_SECONDS),
    }
    samples = rig.take_turns(sides, runs)
    near, far = (
        report.add(id, label, "rows/s", samples[label])
        for id, label in zip(("nearby", "distant"), sides, strict=True)
    )
    report.add_ratio("distant_share", "40 ms away / nearby", "%", far, near)
    report.notes.append(
        "The command is `backfill` with two workers, from its start to its exit. A relay on "
        "loopback adds the round trip of 40 ms. Nearby, there is no relay."
    )


def _rate(rig: Rig, source: Source, round_trip: float) -> float:
    assert rig.server
    rig.fresh_copy(source)
    with (
        other.dual_writing(rig, other.THIS_INSTALLATION) as ours,
        relay.delayed(rig.server.port, round_trip) as port,
    ):
        dsn = make_conninfo(ours.db.dsn, port=port) if round_trip else None
        seconds = ours.run("backfill", dsn=dsn)
        filled = ours.db.value(f"SELECT count({NEW}) FROM {COPY}")
    require(filled == source.rows, f"{filled:,} of {source.rows:,} rows filled")
    return source.rows / seconds
