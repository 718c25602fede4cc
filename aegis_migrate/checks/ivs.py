"""Tells from raw ciphertext whether it was written with one IV, or starts with its own."""

import re
from collections import Counter
from collections.abc import Sequence
from math import comb

from aegis_migrate.ciphers.legacy import LegacyForm, LegacySecrets, Row
from aegis_migrate.database.connection import Database
from aegis_migrate.database.pgcrypto import Pgcrypto


def first_blocks(form: LegacyForm, stored: Sequence[Row]) -> list[Row]:
    """Of each different value."""
    blocks = (
        row.holding((form.message(row.value) or b"")[: form.block_len]) for row in set(stored)
    )
    return [block for block in blocks if len(block.value) == form.block_len]


def start_with_text(
    db: Database, form: LegacyForm, secrets: LegacySecrets, blocks: Sequence[Row]
) -> bool:
    """True if these first blocks are text, encrypted in CBC mode with this key and any one IV.

    Such a block decrypts to the text XOR the IV, which is as unevenly spread as the text. A wrong
    key gives random bytes, and so does a block that is itself an IV.
    """
    cipher = re.split("[-/]", form.options)[0]
    bare = LegacyForm("raw", options=f"{cipher}-ecb/pad:none", secret_by=form.secret_by)
    results = Pgcrypto(db, bare, secrets).decrypt(list(set(blocks)))
    opened = [each for each in results if isinstance(each, bytes)]
    # ASCII has no high bits. Those of two random blocks of 16 bytes agree once in 65,536 times.
    high_bits = Counter(bytes(byte >> 7 for byte in each) for each in opened)
    times = max(high_bits.values(), default=0)
    if times >= (2 if form.block_len == 16 else 4) and times * 2 > len(opened):
        return True
    # In any script, texts have the same byte in the same place far more often than by chance.
    same = Counter(pair for each in opened for pair in enumerate(each))
    by_chance = comb(len(opened), 2) * form.block_len / 256
    return sum(comb(count, 2) for count in same.values()) > 2 * by_chance + 12


def are_fresh(
    db: Database, form: LegacyForm, secrets: LegacySecrets, stored: Sequence[Row]
) -> bool:
    """False if the values' first blocks can't be an IV each."""
    blocks = first_blocks(form, stored)
    return len(set(blocks)) == len(blocks) and not start_with_text(db, form, secrets, blocks)
