import os

from psycopg.conninfo import conninfo_to_dict

_given = conninfo_to_dict(os.environ["AEGIS_MIGRATE_DSN"])
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": _given.pop("dbname"),
        "OPTIONS": _given,
    }
}
INSTALLED_APPS = ["pgcrypto", "shop", "kinds"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
PGCRYPTO_KEY = os.environ["PII_PASSPHRASE"]
USE_TZ = True
TIME_ZONE = "Europe/Lisbon"
