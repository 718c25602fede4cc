"""The account that servers run as: ours, or `nobody` if we are root, which PostgreSQL refuses."""

import os
import pwd
import shlex
import stat
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from aegis_migrate.errors import AegisMigrateError


def _unprivileged_user() -> pwd.struct_passwd | None:
    if os.geteuid() != 0:
        return None
    try:
        return pwd.getpwnam("nobody")
    except KeyError:
        raise AegisMigrateError(
            "PostgreSQL does not run as root, and this host has no user `nobody`.",
            "Run this as an ordinary user.",
        ) from None


def can_reach(folder: Path) -> bool:
    """Whether the account may enter this folder of ours."""
    folder = folder.resolve()
    return _unprivileged_user() is None or all(
        step.stat().st_mode & stat.S_IXOTH for step in (folder, *folder.parents)
    )


def temporary_folder() -> Path:
    """A new folder that the account can enter, and only we can list or change."""
    parent = Path(tempfile.gettempdir())
    folder = Path(
        tempfile.mkdtemp(prefix="aegis-postgres-", dir=parent if can_reach(parent) else "/tmp")
    )
    if _unprivileged_user():
        folder.chmod(0o711)
    return folder


def hand_over(path: Path) -> None:
    """Give the account a file, or a folder with all that it holds."""
    if user := _unprivileged_user():
        # The top goes last, so that the account cannot swap anything while we walk.
        for entry in (*path.rglob("*"), path):
            os.chown(entry, user.pw_uid, user.pw_gid, follow_symlinks=False)


def write_private(path: Path, text: str) -> None:
    """Replace a file, in one step, by one that only the account can read."""
    descriptor, partial = tempfile.mkstemp(dir=path.parent)
    with os.fdopen(descriptor, "w", encoding="utf-8") as file:
        file.write(text)
    hand_over(Path(partial))
    Path(partial).replace(path)


def shell_command(command: Sequence[str | Path]) -> str:
    """A line of shell that runs a program as the account. Not every host has su or runuser."""
    words = [str(word) for word in command]
    if user := _unprivileged_user():
        become = f"os.setgroups([]); os.setgid({user.pw_gid}); os.setuid({user.pw_uid})"
        program = f"import os, sys; {become}; os.execv(sys.argv[1], sys.argv[1:])"
        words = [os.path.realpath(sys.executable), "-IS", "-c", program, *words]
    return shlex.join(words)


def run(
    command: Sequence[str | Path],
    *,
    stdin: str = "",
    environment: Mapping[str, str] | None = None,
) -> None:
    """Run one of PostgreSQL's programs, away from the terminal's signals and our PG* variables."""
    user = _unprivileged_user()
    result = subprocess.run(
        command,
        input=stdin,
        capture_output=True,
        text=True,
        errors="replace",
        cwd="/",
        env={"PATH": os.defpath, "LC_ALL": "C", **(environment or {})},
        user=user.pw_uid if user else None,
        group=user.pw_gid if user else None,
        extra_groups=[] if user else None,
        start_new_session=True,
    )
    if result.returncode != 0:
        raise AegisMigrateError(f"{Path(command[0]).name} failed: {result.stderr.strip()}")
