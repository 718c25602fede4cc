"""Where the migration stands."""

from dataclasses import asdict

from aegis_migrate import migration
from aegis_migrate.cli import output
from aegis_migrate.cli.options import DEFAULT_PLAYBOOK, AsJson, Dsn, PlaybookPath, open_session
from aegis_migrate.cli.progress import figures
from aegis_migrate.monitor import progress


def status(
    playbook: PlaybookPath = DEFAULT_PLAYBOOK, dsn: Dsn = "", as_json: AsJson = False
) -> None:
    """Show the phase, the progress and the gates. It needs no key."""
    with open_session(playbook, dsn) as session:
        state, seen = session.state, progress.load(session.db, session.state.name)
        gates = migration.watched_gates(session)
        if as_json:
            position = {
                "name": state.name,
                "phase": state.phase,
                "activity": state.activity,
                "reads": state.reads,
            }
            output.say_json(
                {**position, **seen.summary(), "gates": [asdict(gate) for gate in gates]}
            )
            return
        if seen.job:
            output.say(f"{seen.job}: {figures(seen)}")
        for gate in gates:
            output.say(f"{gate.name}: {gate.detail}")
        output.conclude(session, f"Reads: {state.reads}.")
