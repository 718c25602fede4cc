"""`apply`: brings sealed columns to what the playbook says."""

from aegis_migrate.applying import runner
from aegis_migrate.cli import options, output, progress


def apply(
    playbook: options.PlaybookPath = options.DEFAULT_PLAYBOOK,
    dsn: options.Dsn = "",
    workers: options.Workers = None,
    dry_run: options.DryRun = False,
    yes: options.Yes = False,
    log_json: options.LogJson = False,
) -> None:
    """Bring finished and born-sealed columns to what the playbook says, online.

    It adds columns and tenants' schemas, and changes `lookup`, `unique`, `cipher` and `roles`.
    Run it again to resume.
    """
    with options.open_session(playbook, dsn, workers) as session:
        found = runner.look(session)
        if dry_run:
            for line in found.lines():
                output.say(f"-- {line}".replace("\n", " "))
            output.print_steps(session, runner.preview(session, found))
        elif not found:
            output.conclude(session, "Already done: the sealed columns are as the playbook says.")
        else:
            listed = "".join(f"  {line}\n" for line in found.lines())
            output.confirm(yes, f"{listed}Apply that?")
            with progress.showing(session.playbook):
                runner.run(session, found)
            output.conclude(session, f"{listed}Done: the sealed columns are as the playbook says.")
