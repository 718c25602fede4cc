"""Imports of what an extra installs."""

from collections.abc import Iterator
from contextlib import contextmanager

from aegis_migrate.errors import UsageError

_PACKAGES = {"bench": "cryptography"}  # where the package is not named as its extra


@contextmanager
def extra(name: str, needed_by: str) -> Iterator[None]:
    """Put it around the imports. It tells a package that is absent from one that fails to load."""
    package = _PACKAGES.get(name, name)
    try:
        yield
    except Exception as error:  # a broken package can raise anything while it loads
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            raise UsageError(
                f"{needed_by} needs the `{name}` extra, which is not installed.",
                f'In the aegis-migrate source folder, run: pip install ".[{name}]"',
            ) from None
        raise UsageError(
            f"{needed_by} needs the `{name}` extra. The package {package} is installed, but is "
            f"too old or broken: {error}.",
            f'In the aegis-migrate source folder, run: pip install --force-reinstall ".[{name}]"',
        ) from None
