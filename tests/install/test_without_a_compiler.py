"""The bundle and the .deb take a table on Debian's own PostgreSQL through all five phases.

It installs a system package, so it runs only when `make test-install` asks for it.
"""

import os
import platform
import re
import shutil
import sys
from pathlib import Path

import pytest

from aegis_migrate import __version__
from install.helpers import old_sessions, run
from support import need, wait_until
from support.debian import DEBIAN, running_debian_server
from support.project import create_player, new_plaintext, write_legacy

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(600),
    pytest.mark.skipif(
        not os.environ.get("AEGIS_TEST_DPKG"), reason="only `make test-install` installs a .deb"
    ),
]

CHECKOUT = Path(__file__).parents[2]
ROOT_KEY_STEPS = (CHECKOUT / "docs/install.md").read_text().split("## The root key")[1]
BUNDLE = f"aegis-migrate-{__version__}-wheels-{platform.machine()}"
PACKAGE = "postgresql-15-aegis"
BUILD_TOOLS = re.compile(
    r"(.*-)?(cc|[cg]\+\+|c[89]9|gcc|cpp|clang.*|as|ld|g?make|python.*)([-.].*)?"
)


@pytest.fixture
def bare_host(tmp_path):
    """The environment of a host that has the system's programs, but no compiler or Python."""
    folder = tmp_path / "bin"
    folder.mkdir()
    system = (path for name in ("/usr/bin", "/usr/sbin") for path in Path(name).iterdir())
    for name, path in {path.name: path for path in system}.items():
        if not BUILD_TOOLS.fullmatch(name):
            (folder / name).symlink_to(path)
    return {"PATH": str(folder), "PIP_CONFIG_FILE": os.devnull}


@pytest.fixture
def tool(tmp_path, bare_host):
    """The command, installed from the bundle alone."""
    run("tar", "-xf", CHECKOUT / "dist" / f"{BUNDLE}.tar.gz", "-C", tmp_path)
    wheels = [path.name for path in (tmp_path / BUNDLE).iterdir()]
    assert [name for name in wheels if not re.search(r"-(any|manylinux.*)\.whl$", name)] == []
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", venv, env=bare_host)
    offline = ("--no-index", "--no-cache-dir", "--no-compile", "--find-links", tmp_path / BUNDLE)
    run(venv / "bin/pip", "install", *offline, "aegis-migrate[pkcs11,yubihsm]", env=bare_host)
    return venv / "bin/aegis-migrate"


@pytest.fixture
def deb(tool, tmp_path):
    """Built by the bundle's tool, as on a build machine. Whatever installs it, this removes it."""
    need("dpkg-shlibdeps")
    if os.geteuid() != 0 or (DEBIAN.parent / "lib/pg_aegis.so").exists():
        pytest.fail("This needs root, on a machine whose PostgreSQL 15 has no pg_aegis.")
    build = ("extension", "package", "--pg-config", DEBIAN / "pg_config", "--out", tmp_path)
    run(tool, *build, env={"PATH": os.defpath})
    [deb] = tmp_path.glob(f"{PACKAGE}_{__version__}_*.deb")
    yield deb
    run("dpkg", "--purge", PACKAGE)
    assert not list(Path("/usr/share/postgresql/15/extension").glob("pg_aegis*"))


@pytest.fixture
def server(deb):
    with running_debian_server() as server:
        yield server


def test_the_bundle_and_the_deb_migrate_a_table(tool, deb, bare_host, db, project):
    def cli(*args, expect=0):
        return run(tool, *args, expect=expect, cwd=project.folder, env=bare_host | project.env)

    for program in ("cc", "gcc", "clang", "make", "python3"):
        assert shutil.which(program, path=bare_host["PATH"]) is None
    create_player(db, 500)
    db.track_statements()
    assert "not installed" in cli("doctor", expect=3)

    assert run("dpkg-deb", "--field", deb, "Depends").endswith(", postgresql-15\n")
    run("dpkg", "--install", deb, env=bare_host)
    cli("keys", "export", "root.keys")
    for language, text in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", ROOT_KEY_STEPS)[1:]:
        text = text.replace("/etc/postgresql", str(db.server.folder))
        if language == "sh":
            text = text.replace(" postgres ", f" {db.server.data_directory.owner()} ")
            run("sh", "-ec", text, cwd=project.folder, env=bare_host)
        else:
            for statement in text.splitlines():
                db.conn.execute(statement)

    cli("run", "--to", "3", "--yes")
    assert old_sessions(project) == []
    run("dpkg", "--install", deb, env=bare_host)  # over the library that db.conn has loaded
    write_legacy(db.conn, 1, "after the upgrade")
    assert new_plaintext(db, 1) == "after the upgrade"
    assert "has 1 session" in old_sessions(project)[0]["detail"]

    cli("run", "--to", "5", "--yes", expect=3)
    db.conn.close()
    db.conn = db.connect()
    wait_until(lambda: not old_sessions(project), "the old session to end")
    cli("run", "--to", "5", "--yes")
    assert project.status()["phase"] == 5
    plaintexts = db.one("SELECT array_agg(p.pii_plain ORDER BY id) FROM player p")
    assert plaintexts == ["after the upgrade", *(f"secret {n}" for n in range(2, 501))]
