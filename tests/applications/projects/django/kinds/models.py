from django.db import models
from pgcrypto import fields


class Record(models.Model):
    """One field of each other kind."""

    text = fields.TextPGPSymmetricKeyField(null=True, db_column="Free Text")
    char = fields.CharPGPSymmetricKeyField(max_length=5)
    integer = fields.IntegerPGPSymmetricKeyField(null=True)
    big = fields.BigIntegerPGPSymmetricKeyField(null=True)
    amount = fields.DecimalPGPSymmetricKeyField(null=True, max_digits=8, decimal_places=2)
    ratio = fields.FloatPGPSymmetricKeyField(null=True)
    day = fields.DatePGPSymmetricKeyField(null=True)
    moment = fields.DateTimePGPSymmetricKeyField(null=True)
    hour = fields.TimePGPSymmetricKeyField(null=True)
