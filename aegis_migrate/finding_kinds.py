"""Every kind of finding, with the harm that it does. Its severity follows from that alone."""

from dataclasses import dataclass
from enum import StrEnum


class Severity(StrEnum):
    BLOCKER = "blocker"
    RISK = "risk"  # a blocker until the playbook accepts it
    ACCEPTED = "accepted"
    WARNING = "warning"
    NOTE = "note"
    SKIPPED = "skipped"  # only `doctor` reports this and the next
    OK = "ok"


class Harm(StrEnum):
    LOSS = "loss"  # a value is lost
    LEAK = "leak"  # a value or a secret reaches someone new
    WRONG = "wrong result"
    FAILURE = "failure"  # a step of ours, or the application, would fail
    COST = "cost"  # time, space or inconvenience
    NONE = "none"


@dataclass(frozen=True)
class Kind:
    harm: Harm
    can_accept: bool = False  # only the user can tell whether the harm is real

    @property
    def severity(self) -> Severity:
        if self.harm is Harm.NONE:
            return Severity.NOTE
        if self.harm is Harm.COST:
            return Severity.WARNING
        return Severity.RISK if self.can_accept else Severity.BLOCKER


KINDS = {
    "archive-lag": Kind(Harm.COST),
    "assigning-trigger": Kind(Harm.LOSS),
    "binary-plaintext": Kind(Harm.LOSS, can_accept=True),
    "bypass": Kind(Harm.NONE),
    "cipher": Kind(Harm.FAILURE),
    "column-default": Kind(Harm.LOSS),
    "column-grants": Kind(Harm.COST),
    "column-length": Kind(Harm.FAILURE, can_accept=True),
    "column-type": Kind(Harm.FAILURE),
    "connections": Kind(Harm.COST),
    "convert-crlf": Kind(Harm.WRONG, can_accept=True),
    "copy-by-name": Kind(Harm.LOSS, can_accept=True),
    "copy-key": Kind(Harm.LOSS),
    "dependent": Kind(Harm.FAILURE),
    "domain-check": Kind(Harm.COST),
    "double-encryption": Kind(Harm.COST),
    "drift": Kind(Harm.LOSS),
    "duplicates": Kind(Harm.FAILURE),
    "empty-sample": Kind(Harm.LOSS, can_accept=True),
    "extension": Kind(Harm.FAILURE),
    "extension-version": Kind(Harm.LOSS),
    "few-values": Kind(Harm.LEAK, can_accept=True),
    "foreign-partition": Kind(Harm.LOSS),
    "generated-column": Kind(Harm.LOSS),
    "guard": Kind(Harm.WRONG),
    "idle-slot": Kind(Harm.COST),
    "inherits": Kind(Harm.WRONG),
    "inherits-later": Kind(Harm.COST),
    "legacy-options": Kind(Harm.FAILURE),
    "legacy-secret": Kind(Harm.FAILURE),
    "legacy-users": Kind(Harm.COST),
    "legacy-values": Kind(Harm.LOSS),
    "lock-headroom": Kind(Harm.FAILURE),
    "lock-slots": Kind(Harm.FAILURE),
    "lock-time": Kind(Harm.COST),
    "lock-timeout": Kind(Harm.COST),
    "lookup": Kind(Harm.NONE),
    "lookup-by-writing": Kind(Harm.LEAK, can_accept=True),
    "lookup-folding": Kind(Harm.WRONG, can_accept=True),
    "lookup-index": Kind(Harm.COST),
    "lookup-key": Kind(Harm.WRONG),
    "lookup-row-security": Kind(Harm.COST),
    "lookup-scan": Kind(Harm.COST),
    "lookup-type": Kind(Harm.WRONG),
    "lost-index": Kind(Harm.COST),
    "missing-grant": Kind(Harm.COST),
    "name-taken": Kind(Harm.FAILURE),
    "new-column-users": Kind(Harm.FAILURE),
    "no-trial": Kind(Harm.COST),
    "not-a-table": Kind(Harm.FAILURE),
    "not-sampled": Kind(Harm.COST),
    "not-valid-check": Kind(Harm.COST),
    "old-ciphertext": Kind(Harm.NONE),
    "old-folding": Kind(Harm.COST),  # its searches are what they have been since the flip
    "old-sessions": Kind(Harm.LOSS, can_accept=True),
    "open-role": Kind(Harm.LEAK, can_accept=True),
    "other-cipher": Kind(Harm.COST),
    "other-key": Kind(Harm.LOSS),
    "other-storage": Kind(Harm.WRONG, can_accept=True),
    "padding-oracle": Kind(Harm.LEAK, can_accept=True),
    "partition": Kind(Harm.FAILURE),
    "paused": Kind(Harm.COST),
    "pgcrypto": Kind(Harm.FAILURE),
    "pending-grant": Kind(Harm.COST),
    "plaintext-copy": Kind(Harm.LEAK, can_accept=True),
    "plaintext-remains": Kind(Harm.NONE),
    "positional-seed": Kind(Harm.NONE),
    "positional-sql": Kind(Harm.WRONG, can_accept=True),
    "prepared-select-star": Kind(Harm.NONE),
    "private-column": Kind(Harm.FAILURE, can_accept=True),
    "privilege": Kind(Harm.FAILURE),
    "publication": Kind(Harm.LOSS, can_accept=True),
    "publication-gap": Kind(Harm.LOSS),
    "rate-limit": Kind(Harm.COST),
    "raw-plaintext": Kind(Harm.NONE),
    "reader-path": Kind(Harm.COST),
    "rejects": Kind(Harm.FAILURE),
    "rejects-expected": Kind(Harm.COST),
    "repeatable-read": Kind(Harm.NONE),
    "replaced-index": Kind(Harm.NONE),
    "replica-identity": Kind(Harm.FAILURE),
    "replica-identity-full": Kind(Harm.LOSS, can_accept=True),
    "replica-lag": Kind(Harm.COST),
    "replicas": Kind(Harm.FAILURE),
    "replication-slot": Kind(Harm.FAILURE),
    "root-key": Kind(Harm.FAILURE),
    "row-copy": Kind(Harm.WRONG),
    "row-security": Kind(Harm.LOSS),
    "sample": Kind(Harm.NONE),
    "searchable": Kind(Harm.COST),
    "secret-by": Kind(Harm.FAILURE),
    "select-star": Kind(Harm.FAILURE, can_accept=True),
    "select-star-seen": Kind(Harm.COST),
    "server-version": Kind(Harm.FAILURE),
    "shared-secret": Kind(Harm.LEAK, can_accept=True),
    "shared-tenant-key": Kind(Harm.NONE),
    "slot-waits": Kind(Harm.COST),
    "slow-values": Kind(Harm.COST),
    "stale-copy": Kind(Harm.WRONG),
    "standby-readers": Kind(Harm.FAILURE),
    "standbys": Kind(Harm.COST),
    "statements": Kind(Harm.NONE),
    "stored-row": Kind(Harm.COST),
    "stored-secret": Kind(Harm.NONE),
    "subscription": Kind(Harm.FAILURE, can_accept=True),
    "tenant-move": Kind(Harm.COST),
    "tenant-secret": Kind(Harm.FAILURE),
    "too-many-columns": Kind(Harm.FAILURE),
    "trigger-order": Kind(Harm.LOSS),
    "trigger-reads": Kind(Harm.COST),
    "typed-table": Kind(Harm.FAILURE),
    "unchecked-copy": Kind(Harm.LOSS, can_accept=True),
    "unfinished-step": Kind(Harm.FAILURE),
    "unique-columns": Kind(Harm.FAILURE),
    "unknown-role": Kind(Harm.FAILURE),
    "unknown-tenants": Kind(Harm.COST),
    "unreadable-sample": Kind(Harm.LOSS, can_accept=True),
    "untested-version": Kind(Harm.FAILURE, can_accept=True),
    "user-triggers": Kind(Harm.WRONG, can_accept=True),
    "wal-limit": Kind(Harm.COST),
    "weak-cipher": Kind(Harm.COST),
    "whole-row": Kind(Harm.COST),  # the `readers` gate blocks
    "write-back-clear": Kind(Harm.WRONG, can_accept=True),
    "write-back-format": Kind(Harm.WRONG, can_accept=True),
    "write-back-secret": Kind(Harm.WRONG, can_accept=True),
    "wrong-iv": Kind(Harm.LOSS, can_accept=True),
    "wrong-tenant-secret": Kind(Harm.LOSS, can_accept=True),
}

RISKS = tuple(name for name, kind in KINDS.items() if kind.can_accept)
