"""Imports of an HSM's library, which an extra of the same name installs."""

from collections.abc import Iterator
from contextlib import contextmanager

from aegis_migrate.errors import UsageError


@contextmanager
def extra(name: str, needed_by: str) -> Iterator[None]:
    """Put it around the imports. It tells a package that is absent from one that fails to load."""
    try:
        yield
    except Exception as error:  # a broken package can raise anything while it loads
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            raise UsageError(
                f"{needed_by} needs the `{name}` extra, which is not installed.",
                f'In the aegis-migrate source folder, run: pip install ".[{name}]"',
            ) from None
        raise UsageError(
            f"{needed_by} needs the `{name}` extra. The package {name} is installed, but is "
            f"too old or broken: {error}.",
            f'In the aegis-migrate source folder, run: pip install --force-reinstall ".[{name}]"',
        ) from None
