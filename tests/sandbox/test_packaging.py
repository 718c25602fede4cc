"""The package works when installed outside the checkout, however it got there."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import need

CHECKOUT = Path(__file__).resolve().parents[2]
PACKAGED = ("aegis_migrate", "native", "LICENSE", "MANIFEST.in", "README.md", "pyproject.toml")


def run(*command, cwd, **environment):
    environment = os.environ | environment
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_of_checkout(folder):
    folder.mkdir()
    litter = shutil.ignore_patterns("__pycache__", "*.so", "*.o", "build")
    for name in (*PACKAGED, "setup.py", ".gitignore"):
        if (CHECKOUT / name).is_dir():
            shutil.copytree(CHECKOUT / name, folder / name, ignore=litter)
        elif (CHECKOUT / name).exists():
            shutil.copy(CHECKOUT / name, folder)
    return folder


def as_wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", "--wheel", cwd=source)
    [wheel] = source.glob("dist/*-cp311-abi3-*.whl")
    return wheel


def as_sdist(source):
    run(sys.executable, "-m", "build", "--no-isolation", "--sdist", cwd=source)
    [sdist] = source.glob("dist/*.tar.gz")
    return sdist


def as_git_url(source):
    git = (need("git"), "-c", "user.name=test", "-c", "user.email=test@example.com")
    run(*git, "init", cwd=source)
    run(*git, "add", ".", cwd=source)
    run(*git, "commit", "--no-gpg-sign", "--message=Everything", cwd=source)
    return f"git+{source.as_uri()}"


@pytest.fixture(autouse=True)
def quick_compiler(tmp_path, monkeypatch):
    """What matters here is which files arrive, and optimising would take most of the time."""
    compiler = tmp_path / "quick-cc"
    compiler.write_text(f'#!/bin/sh\nexec {os.environ.get("CC", "cc")} "$@" -O0 -g0\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))


@pytest.fixture(params=[as_wheel, as_sdist, as_git_url])
def site(request, tmp_path):
    """A folder with the package installed in it. Its dependencies are those of the tests."""
    source, site = copy_of_checkout(tmp_path / "source"), tmp_path / "site"
    pip = (sys.executable, "-m", "pip", "install", "--no-index", "--no-cache-dir", "--no-deps")
    run(*pip, "--no-build-isolation", "--target", site, request.param(source), cwd=tmp_path)
    source.rename(tmp_path / "original")  # Nothing may still point there.
    return site


def names(folder, pattern):
    return {path.relative_to(folder) for path in folder.glob(pattern)}


def test_an_installed_package_is_whole_and_installs_the_extension(site, pg_config, tmp_path):
    package, original = site / "aegis_migrate", tmp_path / "original"
    for pattern in ("**/*.py", "**/*.sql"):
        assert names(package, pattern) >= names(original / "aegis_migrate", pattern)
    for pattern in ("native/core/*.[ch]", "native/pg_aegis/*.[ch]", "native/pg_aegis/*.sql"):
        assert names(package, pattern) == names(original, pattern) != set()
    assert (site / "bin" / "aegis-migrate").is_file()

    program = """if True:
        import sys
        from aegis_migrate.ciphers import _native
        from aegis_migrate.database.extension_build import install_extension, source_folder
        print(_native.__file__, source_folder(), install_extension(sys.argv[1]).library, sep="\\n")
    """
    output = run(sys.executable, "-c", program, pg_config(), cwd=tmp_path, PYTHONPATH=str(site))
    module, sources, library = map(Path, output.splitlines())
    assert module.is_relative_to(package)
    assert sources == package / "native"
    assert b"Pg_magic_func" in library.read_bytes()
