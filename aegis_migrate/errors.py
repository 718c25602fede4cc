"""The errors that users see: each names its cause and remedy, and carries an exit code."""

from collections.abc import Iterable


class AegisMigrateError(Exception):
    """Something failed. The text never holds a key, a passphrase or plaintext."""

    exit_code = 1

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}".strip()


class UsageError(AegisMigrateError):
    """The command line or the playbook is wrong."""

    exit_code = 2


class GateError(AegisMigrateError):
    """A safety gate said no. `names` are those of the gates or the findings, if it has any."""

    exit_code = 3

    def __init__(self, cause: str, remedy: str = "", names: Iterable[str] = ()) -> None:
        super().__init__(cause, remedy)
        self.names = frozenset(names)


class DecryptionError(AegisMigrateError):
    """A sealed value does not open."""


class Superseded(AegisMigrateError):
    """Another command changed the migration under this one."""


class SecretUnavailable(UsageError):
    """A file or variable that the playbook names is not there."""


class Stale(Superseded):
    """The state moved after a step was planned. The caller looks again and plans anew."""

    def __init__(self) -> None:
        super().__init__("Another command changed the migration.", "Run this command again.")

    def __reduce__(self) -> tuple[type["Stale"], tuple[()]]:
        return Stale, ()
