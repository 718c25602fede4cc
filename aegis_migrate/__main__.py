"""The entry point of `aegis-migrate` and of `python -m aegis_migrate`."""

import sys


def main() -> None:
    try:
        from aegis_migrate import cli  # takes long enough for a Ctrl-C
    except KeyboardInterrupt:
        sys.exit("Stopped before it began.")
    cli.main()


if __name__ == "__main__":
    main()
