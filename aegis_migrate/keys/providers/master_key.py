"""What every HSM provider offers."""

from typing import Protocol


class MasterKey(Protocol):
    """A key that never leaves its HSM. It binds what it wraps to an identity."""

    def wrap(self, secret: bytes, identity: bytes) -> bytes: ...

    def unwrap(self, wrapped: bytes, identity: bytes) -> bytes | None:
        """None if another master key wrapped it, or if it or its identity was changed."""
