"""Who runs the probes, and with which settings."""

import re
from collections.abc import Iterable, Sequence

from aegis_migrate.database.connection import Database
from aegis_migrate.database.quoting import ident, unquoted
from aegis_migrate.trial import production
from aegis_migrate.trial.probes import Actor
from aegis_migrate.trial.scratch import Scratch
from aegis_migrate.trial.values import Columns, Values

_SETTING = re.compile(r"current_setting\s*\(\s*'+(\w+\.[\w.]+)'", re.IGNORECASE)
_CALLS_PGCRYPTO = re.compile(r"(en|de)crypt\w*\s*\(", re.IGNORECASE)
SOUNDS_SECRET = re.compile(r"key|secret|pass|pw", re.IGNORECASE)


class Actors:
    """An application sets custom settings such as app.key itself, so those are guessed."""

    def __init__(
        self, source: Database, scratch: Scratch, columns: Columns, texts: Sequence[str]
    ) -> None:
        self._source, self._scratch = source, scratch
        self._settings = production.Settings.read(source)
        self._guessed = _guess_settings(source, columns, texts)
        self._user = source.value("SELECT current_user::text")
        self._names = {stand_in: name for name, stand_in in scratch.stand_ins.items()}
        self.owner = Actor("the owner", scratch.owner, self.named(self._user).settings)

    def named(self, name: str) -> Actor:
        settings = self._guessed | self._settings.of(name)
        settings["search_path"] = settings["search_path"].replace('"$user"', ident(name))
        return Actor(name, self._scratch.stand_ins[name], settings)

    def listed(self, roles: Iterable[str] | None) -> list[Actor]:
        """For a column's `roles`. Without them, the key goes to the role that migrates."""
        known = self._scratch.stand_ins
        names = [self._user] if roles is None else [role for role in roles if role in known]
        logins = (login for name in names for login in production.logins(self._source, name))
        return [self.named(login) for login in dict.fromkeys(logins)]

    def typed(self, sql: str) -> list[Actor]:
        """The role with this name in SQL, unless it has been dropped."""
        return [self.named(name) for name in [unquoted(sql)] if name in self._scratch.stand_ins]

    def behind(self, stand_ins: Iterable[str]) -> list[Actor]:
        others = [each for each in stand_ins if each in self._names and each != self.owner.role]
        return self.listed(self._names[each] for each in others)


def secret_for(columns: Columns, text: str) -> str:
    """The legacy secret of the column that a definition most likely means."""

    def mentions(values: Values) -> tuple[bool, bool]:
        return values.target.table.name in text, values.target.column in text

    keyed = [values for values in columns.values() if values.every_secret]
    secret = max(keyed, key=mentions).every_secret[0] if keyed else b""
    is_text = secret.decode(errors="replace").encode() == secret and 0 not in secret
    return secret.decode() if is_text else f"\\x{secret.hex()}"


def _guess_settings(source: Database, columns: Columns, texts: Sequence[str]) -> dict[str, str]:
    """What our own connection has, else the legacy secret where that fits, else 1."""
    secret: dict[str, str] = {}
    other: dict[str, str] = {}
    for text in texts:
        for name in _SETTING.findall(text):
            if SOUNDS_SECRET.search(name) or _is_argument_of_pgcrypto(name, text):
                secret.setdefault(name, secret_for(columns, text))
            else:
                other[name] = "1"
    return {
        name: source.value("SELECT current_setting($1, true)", name) or guess
        for name, guess in (other | secret).items()
        if not name.startswith(("pg_", "aegis_migrate."))
    }


def _is_argument_of_pgcrypto(name: str, text: str) -> bool:
    for call in _CALLS_PGCRYPTO.finditer(text):
        before = text[call.end() :].partition(f"'{name}'")
        if before[1] and ";" not in before[0] and before[0].count("(") > before[0].count(")"):
            return True
    return False
