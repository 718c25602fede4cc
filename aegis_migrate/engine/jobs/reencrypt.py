"""`keys reencrypt`: seals values anew under their key's newest version."""

from collections.abc import Iterator
from dataclasses import dataclass

from aegis_migrate.ciphers.envelope import KEPT
from aegis_migrate.ciphers.legacy import Failure
from aegis_migrate.engine.convert import BAD_SEAL, ColumnCrypto, Outcome, Values
from aegis_migrate.engine.job import Side
from aegis_migrate.engine.jobs.sweeping import SweepingJob
from aegis_migrate.schema.target import Target


@dataclass(frozen=True)
class Reencrypt(SweepingJob):
    old_key_ids: tuple[int, ...]

    name = "reencrypt"
    source = destination = Side.NEW
    endless_remedy = "Some client still seals with an old version. Restart it, then run this again."

    @property
    def purpose(self) -> str:
        """It always names the tables, since it also covers partitions that were detached."""
        return f"(False, False, False, {self.old_key_ids}, []){self._table_names()}"

    def pending(self, target: Target) -> str:
        return f"({self.has_value(target)} AND {target.sealed_under(self.old_key_ids)})"

    def convert(self, crypto: ColumnCrypto, values: Values) -> Iterator[Outcome]:
        seal = crypto.sealer(len(values.sources))
        for sealed in values.sources:
            if sealed is None:
                yield None
            elif (plaintext := crypto.unseal(sealed)) is None:
                yield Failure(BAD_SEAL)
            else:
                yield crypto.keep(plaintext) if sealed[:1] == KEPT else seal(plaintext)
