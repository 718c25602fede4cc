import pytest

from aegis_migrate.sandbox.install import install_postgres
from support.servers import VERSION


@pytest.fixture
def pg_config(tmp_path):
    """Write a pg_config that installs under `tmp_path`, and so leaves the shared cache alone.

    Keywords replace its answers: `pg_config(version="PostgreSQL 14.1")`.
    """
    (tmp_path / "lib" / "postgresql").mkdir(parents=True)
    (tmp_path / "share" / "postgresql" / "extension").mkdir(parents=True)

    def write(major=VERSION, **answers):
        real = install_postgres(major, extension=False).bin("pg_config")
        answers = {
            "pkglibdir": tmp_path / "lib" / "postgresql",
            "sharedir": tmp_path / "share" / "postgresql",
        } | answers
        cases = "".join(f"--{k.replace('_', '-')}) echo '{v}';;\n" for k, v in answers.items())
        script = tmp_path / "pg_config"
        script.write_text(f'#!/bin/sh\ncase "$1" in\n{cases}*) exec "{real}" "$@";;\nesac\n')
        script.chmod(0o755)
        return script

    return write
