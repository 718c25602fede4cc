"""With AEGIS_TEST_IMAGE set, the fixtures' servers are containers."""

import psycopg
import pytest

from support.servers import IMAGE, VERSION

pytestmark = pytest.mark.skipif(not IMAGE, reason="AEGIS_TEST_IMAGE is not set")


def test_a_container_has_the_version_the_settings_and_the_extension(db):
    assert db.conn.info.server_version // 10_000 == VERSION
    assert db.one("SELECT pg_read_file('/proc/1/comm')") == "postgres\n"
    assert db.one("SHOW wal_level") == "logical"
    db.conn.execute("CREATE EXTENSION pg_aegis")
    assert len(db.one("SELECT aegis_status()")["root_fingerprints"]) == 1


def test_a_container_without_the_extension(make_server, make_db):
    db = make_db(server=make_server(extension=False))
    with pytest.raises(psycopg.Error, match="pg_aegis"):
        db.conn.execute("CREATE EXTENSION pg_aegis")


def test_what_a_container_cannot_give_skips(server):
    with pytest.raises(pytest.skip.Exception, match="stop the server"):
        server.restart()
