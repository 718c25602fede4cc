"""Install conda-forge's PostgreSQL. Run as a script: fetch.py VERSION PREFIX DOWNLOADS."""

import asyncio
import os
import sys
from pathlib import Path

CANNOT_IMPORT = 4  # an exit code


async def fetch(version: str, prefix: Path, downloads: Path) -> None:
    from rattler import Gateway, VirtualPackage, install, solve

    records = await solve(
        ["conda-forge"],
        [f"postgresql {version}.*"],
        gateway=Gateway(cache_dir=downloads / "index"),
        virtual_packages=VirtualPackage.detect(),
    )
    await install(records, prefix, cache_dir=downloads / "packages", show_progress=False)


if __name__ == "__main__":
    # py-rattler's threads abort an interpreter that shuts down normally, hence os._exit.
    try:
        asyncio.run(fetch(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])))
    except Exception as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(CANNOT_IMPORT if isinstance(error, ImportError) else 1)
    os._exit(0)
