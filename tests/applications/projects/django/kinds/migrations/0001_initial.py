# ruff: noqa: RUF012
import pgcrypto.fields
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Record",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "text",
                    pgcrypto.fields.TextPGPSymmetricKeyField(db_column="Free Text", null=True),
                ),
                ("char", pgcrypto.fields.CharPGPSymmetricKeyField(max_length=5)),
                ("integer", pgcrypto.fields.IntegerPGPSymmetricKeyField(null=True)),
                ("big", pgcrypto.fields.BigIntegerPGPSymmetricKeyField(null=True)),
                (
                    "amount",
                    pgcrypto.fields.DecimalPGPSymmetricKeyField(
                        decimal_places=2, max_digits=8, null=True
                    ),
                ),
                ("ratio", pgcrypto.fields.FloatPGPSymmetricKeyField(null=True)),
                ("day", pgcrypto.fields.DatePGPSymmetricKeyField(null=True)),
                ("moment", pgcrypto.fields.DateTimePGPSymmetricKeyField(null=True)),
                ("hour", pgcrypto.fields.TimePGPSymmetricKeyField(null=True)),
            ],
        ),
    ]
