"""The states and locks in docs/architecture.md are written from what the code declares.

After changing either: AEGIS_WRITE_DOCS=1 make test ARGS=tests/phases/test_architecture.py
"""

import os
import re
from pathlib import Path

from aegis_migrate.locking.locks import Lock
from aegis_migrate.migration import proof, runner
from aegis_migrate.migration.phases import p5_drop
from aegis_migrate.migration.session import Session
from aegis_migrate.playbook import parse
from aegis_migrate.schema.position import END_OF_PHASE, PHASE_NAMES, TRANSITIONS
from support.project import create_player

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"


def check_section(name, lines):
    pattern = re.compile(rf"(?s)(<!-- {name} -->\n).*?(<!-- end -->)")
    page = PAGE.read_text()
    assert pattern.search(page)
    expected = pattern.sub(lambda found: found[1] + "\n".join([*lines, found[2]]), page)
    if os.environ.get("AEGIS_WRITE_DOCS"):
        PAGE.write_text(expected)
    assert PAGE.read_text() == expected


def table(header, rows):
    return [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]


def test_the_states():
    lines = ["```mermaid", "flowchart LR"]
    lines += [f'    {end.name}(["{n} {end.name}"])' for n, end in enumerate(END_OF_PHASE)]
    for position, (forward, back) in TRANSITIONS.items():
        if forward is not position:
            lines.append(
                f"    {position.name} -- {PHASE_NAMES[position.next_phase]} --> {forward.name}"
            )
        if back is not position:
            lines.append(f"    {position.name} -.-> {back.name}")
    check_section("states", [*lines, "```"])


def test_the_locks():
    header = ["Lock", "Mode", "On", "We wait for it", "We hold it", "Who waits for us"]
    check_section("locks", table(header, [[lock.name, *lock.value[:5]] for lock in Lock]))


def planned_steps(project):
    """Each command's steps, in the order in which a migration goes forward and then back."""
    steps = {}
    with Session(parse.load(project.playbook), project.db.dsn) as session:
        steps |= {PHASE_NAMES[phase]: each for phase, each in runner.preview(session, 5)}
        project.to(4)
        session.reload()
        steps["drop --rehearse"] = p5_drop.rehearsal(session, session.state)
        rehearsed = steps["drop --rehearse"][-1].after
        steps["rollback of a rehearsal"] = p5_drop.backward(session, rehearsed)
        project.to(5)
        session.reload()
        for phase, each in runner.preview(session, 0, backward=True):
            steps[f"rollback of {PHASE_NAMES[phase]}"] = each
    return steps


def test_the_locks_of_each_step(make_db, make_project, monkeypatch):
    monkeypatch.setattr(proof, "APPLICATION_GRACE_SECONDS", 0.01)
    modes = {}
    for mode in ("trigger", "application"):
        create_player(db := make_db())
        modes[mode] = planned_steps(make_project(db).write(dual_write=mode))
    rows = []
    for command in modes["trigger"]:
        steps = list(modes["application"][command])
        for place, step in enumerate(modes["trigger"][command]):
            if step.summary not in [each.summary for each in steps]:
                steps.insert(place, step)
        for number, step in enumerate(steps):
            has_it = [m for m in modes if step.summary in [s.summary for s in modes[m][command]]]
            only = f" ({has_it[0]} mode)" if len(has_it) == 1 else ""
            locks = ", ".join(lock.name for lock in step.locks) or "none"
            rows.append([command if number == 0 else "", step.summary.rstrip(".") + only, locks])
    check_section("steps", table(["Command", "Step", "Locks"], rows))
