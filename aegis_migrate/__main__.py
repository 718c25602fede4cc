"""The entry point of `aegis-migrate` and of `python -m aegis_migrate`."""

import gc
import sys


def main() -> None:
    gc.disable()  # importing makes many objects and no garbage
    try:
        from aegis_migrate import cli  # takes long enough for a Ctrl-C
    except KeyboardInterrupt:
        sys.exit("Stopped before it began.")
    gc.freeze()
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()
