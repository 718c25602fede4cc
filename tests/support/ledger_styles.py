"""How a version of the ledger's application reads and writes the secret column.

Another application is another subclass of `Style`, handed to `Ledger(styles=...)`.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple


class Expr(NamedTuple):
    """A piece of SQL and its parameters. The table's alias is `p`."""

    sql: str
    params: tuple = ()


def bound(value):
    return Expr("%s", (value,))


def joined(exprs):
    exprs = list(exprs)
    return Expr(", ".join(e.sql for e in exprs), tuple(p for e in exprs for p in e.params))


class Reading(NamedTuple):
    """A select list, and the function that turns its values into plaintext on the client."""

    select: Expr
    open: Callable = lambda plaintext: plaintext


class Style(ABC):
    #: How the application reads.
    reading: Reading
    #: How `Ledger.check` opens this style's column alone, with no fallback.
    column_reading: Reading
    #: The column that it writes, if that is always the same one.
    column: str | None = None

    @abstractmethod
    def write(self, plaintext):
        """Each column to write, with its `Expr`. None is an erasure."""

    def carried(self, knows_new_column):
        """The columns that an ORM loads and saves as stored. With none, it encrypts afresh."""
        return ()


class OldStyle(Style):
    """pgcrypto, on the legacy column."""

    column = "pii"

    def __init__(self, passphrase):
        self.passphrase = passphrase
        self.reading = Reading(Expr("pgp_sym_decrypt(p.pii, %s)", (passphrase,)))
        self.column_reading = self.reading

    def write(self, plaintext):
        return {"pii": Expr("pgp_sym_encrypt(%s, %s)", (plaintext, self.passphrase))}

    def carried(self, knows_new_column):
        return ("pii", "pii_aegis") if knows_new_column else ("pii",)


class NewStyle(Style):
    """pg_aegis: writes the new column, and reads through the reader."""

    column = "pii_aegis"

    def __init__(self, key):
        self.key = key
        self.reading = Reading(Expr("p.pii_plain"))
        self.column_reading = Reading(Expr("aegis_decrypt(p.pii_aegis, %s::text)", (key,)))

    def write(self, plaintext):
        return {"pii_aegis": Expr("aegis_encrypt(%s::text, %s::text)", (plaintext, self.key))}


class PlainStyle(OldStyle):
    """The legacy column, which is not encrypted."""

    def __init__(self):
        self.reading = self.column_reading = Reading(Expr("p.pii"))

    def write(self, plaintext):
        return {"pii": Expr("%s::text", (plaintext,))}


class ByFlags(Style):
    """Seals and opens with the client, and names the columns that the flags allow."""

    def __init__(self, client, old):
        self.client = client
        self.old = old
        self.column_reading = Reading(Expr("p.pii_aegis"), self.open)
        # A COPY's rows must agree on their columns, so a writer asks for flags only as it reads.
        self.latest = threading.local()

    def open(self, sealed, plaintext=None):
        return plaintext if sealed is None else self.client.decrypt(sealed, "pii")

    @property
    def reading(self):
        flags = self.latest.flags = self.client.flags()
        legacy, params = self.old.reading.select
        if flags.writes == "aegis":
            return self.column_reading
        if flags.reads == "legacy":
            return Reading(Expr(f"NULL, {legacy}", params), self.open)
        fallback = f"p.pii_aegis, CASE WHEN p.pii_aegis IS NULL THEN {legacy} END"
        return Reading(Expr(fallback, params), self.open)

    def write(self, plaintext):
        writes = (getattr(self.latest, "flags", None) or self.client.flags()).writes
        columns = {} if writes == "aegis" else self.old.write(plaintext)
        if writes != "legacy":
            sealed = None if plaintext is None else self.client.encrypt(plaintext, "pii")
            columns["pii_aegis"] = Expr("%s::bytea", (sealed,))
        return columns
