"""A secret that a command prints, such as a KMS or Vault client."""

import subprocess

from aegis_migrate.errors import AegisMigrateError
from aegis_migrate.playbook.model import SecretSource

TIMEOUT_SECONDS = 60
_REMEDY = "Run it by hand in the playbook's folder: it must print the secret and exit with 0."


def read(source: SecretSource) -> bytes:
    try:
        # Its stderr is dropped, since a failing command may echo the secret.
        done = subprocess.run(
            source.value,
            shell=isinstance(source.value, str),
            cwd=source.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            timeout=TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        problem = f"gave no answer in {TIMEOUT_SECONDS} seconds"
    except OSError as error:
        problem = f"did not start ({error.strerror})"
    else:
        if done.returncode == 0:
            return done.stdout
        problem = f"exited with {done.returncode}"
    raise AegisMigrateError(f"No secret came from {source}: it {problem}.", _REMEDY)
