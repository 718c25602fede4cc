"""Whole commands: against another installation's, and the way back against the way forward."""

from functools import partial

from aegis_migrate.migration import runner, verification
from aegis_migrate.sandbox.bench.figures import Report, Target
from aegis_migrate.sandbox.bench.rig import COPY, LEGACY, Rig, Source, plaintext, require, timed
from benchmarks import other

_GAINS = {"backfill": 1.4, "verify": 1.2}


def compare(rig: Rig, report: Report, rows: int, runs: int, against: str | None) -> None:
    source = rig.source(rows)
    sides = {"this": other.THIS_INSTALLATION} | ({"other": against} if against else {})
    seconds = rig.take_turns(
        {f"{side} installation": partial(_forward, rig, source, sides[side]) for side in sides},
        runs,
    )
    for command, gain in _GAINS.items():
        ours, *theirs = (
            report.add(
                f"{side}_{command}",
                f"`{command}`, {side} installation",
                "rows/s",
                [rows / run[command] for run in seconds[f"{side} installation"]],
            )
            for side in sides
        )
        for figure in theirs:
            label = f"`{command}`: this installation / the other"
            report.add_ratio(f"{command}_gain", label, "x", ours, figure, Target(gain))
    report.notes.append("Each installation's commands have two workers, and their start counts.")
    if not against:
        report.notes.append("Give --against to compare those commands with another installation's.")


def _forward(rig: Rig, source: Source, command: str) -> dict[str, float]:
    rig.fresh_copy(source)
    with other.dual_writing(rig, command) as installation:
        return {name: installation.run(name) for name in _GAINS}


def rebuild(rig: Rig, report: Report, rows: int, runs: int) -> None:
    side = partial(_there_and_back, rig, rig.source(rows))
    (seconds,) = rig.take_turns({"back-fill, drop and rebuild": side}, runs).values()
    forward, back = ([rows / each for each in way] for way in zip(*seconds, strict=True))
    there = report.add("forward", "Back-fill and verify: two workers", "rows/s", forward)
    again = report.add("rebuild", "Rebuild with its verify: two workers", "rows/s", back)
    label = "Rebuild / back-fill, each with its verify"
    report.add_ratio("rebuild_share", label, "%", again, there, Target(60))


def _there_and_back(rig: Rig, source: Source) -> tuple[float, float]:
    rig.fresh_copy(source)
    with rig.migrating(2, workers=2) as session:
        rig.settle()
        forward = timed(lambda: runner.advance(session, 3))
        forward += timed(lambda: verification.verify(session))
        runner.advance(session, 5)
        rig.db.execute(f"VACUUM {COPY}")
        rig.settle()
        back = timed(lambda: runner.roll_back(session, 4))
    filled, wrong = rig.db.rows(
        f"""SELECT count({LEGACY}), count(*) FILTER (WHERE CASE WHEN id % 100 = 0
            THEN {rig.pgp_decrypt(LEGACY)} IS DISTINCT FROM {plaintext()} END) FROM {COPY}"""
    )[0]
    require(filled == source.rows and not wrong, f"{filled:,} rows rebuilt, {wrong} wrong")
    return forward, back
