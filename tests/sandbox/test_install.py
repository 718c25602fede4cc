"""The cache of installations is ours alone, and follows the extension's sources."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from aegis_migrate.database import extension_build
from aegis_migrate.errors import AegisMigrateError, UsageError
from aegis_migrate.sandbox import account, install
from support.servers import VERSION

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="concerns root alone")


@pytest.fixture
def cache(monkeypatch):
    parent = account.temporary_folder()
    monkeypatch.setenv("AEGIS_MIGRATE_CACHE", str(parent / "cache"))
    yield parent.resolve() / "cache"
    shutil.rmtree(parent)


def test_the_cache_is_created_where_the_variable_says(cache):
    assert install.cache_folder() == cache
    assert cache.is_dir()


@pytest.mark.parametrize("shared", [".", ".."])
def test_a_cache_that_others_can_write_is_refused(cache, shared):
    cache.mkdir()
    (cache / shared).chmod(0o777)
    with pytest.raises(AegisMigrateError, match=r"Another user can change.*AEGIS_MIGRATE_CACHE"):
        install.install_postgres()


@as_root
def test_a_cache_that_another_user_made_is_refused(cache):
    cache.mkdir()
    account.hand_over(cache)
    with pytest.raises(AegisMigrateError, match="Another user can change"):
        install.install_postgres()


@as_root
def test_a_cache_out_of_the_servers_reach_is_refused(cache):
    cache.parent.chmod(0o700)
    with pytest.raises(AegisMigrateError, match="cannot enter"):
        install.install_postgres()


def test_an_unsupported_version_is_refused():
    with pytest.raises(UsageError, match="15 to 18"):
        install.install_postgres(14)


def test_the_extension_is_built_once_for_each_state_of_its_sources(tmp_path, monkeypatch):
    sources = shutil.copytree(extension_build.source_folder() / "core", tmp_path / "core")
    installation = install.install_postgres(VERSION)
    cache = tmp_path / "cache"
    (cache / installation.prefix.name).mkdir(parents=True)
    (cache / installation.prefix.name / ".complete").touch()
    builds = []
    monkeypatch.setattr(install, "cache_folder", lambda: cache)
    monkeypatch.setattr(install, "install_extension", builds.append)
    monkeypatch.setattr(extension_build, "source_folder", lambda: tmp_path)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(install.install_postgres, [VERSION] * 8))
    assert len(builds) == 1

    (sources / "aegis.h").write_text("/* changed */")
    install.install_postgres(VERSION)
    assert len(builds) == 2
