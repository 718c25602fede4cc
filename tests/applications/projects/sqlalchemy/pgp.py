"""A column type that has pgcrypto encrypt and decrypt, as many projects have one."""

import os

from sqlalchemy import String, TypeDecorator, func, type_coerce
from sqlalchemy.dialects.postgresql import BYTEA

PASSPHRASE = os.environ["PII_PASSPHRASE"]


class PGPString(TypeDecorator):
    impl = BYTEA
    cache_ok = True

    def __init__(self, passphrase):
        super().__init__()
        self.passphrase = passphrase

    def bind_expression(self, value):
        return func.pgp_sym_encrypt(type_coerce(value, String), self.passphrase)

    def column_expression(self, column):
        return func.pgp_sym_decrypt(column, self.passphrase)
