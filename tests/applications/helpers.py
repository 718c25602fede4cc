"""The manual's examples, the projects that they apply to, and a way to run two versions at once."""

import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
PAGES = ("applications", "django", "sqlalchemy", "hibernate", "rails")
MANUAL = "\n".join((HERE.parents[1] / "docs" / f"{page}.md").read_text() for page in PAGES)


def examples(language):
    return re.findall(rf"^```{language}\n(.*?)^```", MANUAL, re.DOTALL | re.MULTILINE)


def copy_project(name, to):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(HERE / "projects" / name, to, dirs_exist_ok=True, ignore=ignore)


def apply_diff(folder, name):
    """Change a file as the manual's diff for it says. Each hunk must fit in exactly one place."""
    (diff,) = (each for each in examples("diff") if each.startswith(f"--- {name}\n"))
    path = folder / name
    text = path.read_text()
    for hunk in diff.split("\n", 1)[1].split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(it[1:] for it in lines if it[0] != skip) for skip in "+-")
        assert text.count(old) == 1, f"the manual's diff does not fit {name}:\n{old}"
        text = text.replace(old, new)
    path.write_text(text)


def as_owner(db):
    """From here on `db` connects as a role that owns the database and has no other privilege."""
    owner = db.create_role("owner")
    db.conn.execute(f"ALTER DATABASE {db.name} OWNER TO {owner}")
    db.conn.execute("DROP EXTENSION pg_stat_statements")  # nobody has created it for this owner
    db.dsn, db.conn = db.dsn_as(owner), db.connect(owner)
    return db


class Version:
    """One version of an application. Calling a method calls that function of its `service.py`."""

    def __init__(self, folder, env):
        self._process = subprocess.Popen(
            [sys.executable, HERE / "host.py"],
            cwd=folder,
            env=os.environ | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def __getattr__(self, name):
        def call(*args, **options):
            pickle.dump((name, args, options), self._process.stdin)
            self._process.stdin.flush()
            result, failure = pickle.load(self._process.stdout)
            assert failure is None, failure
            return result

        return call

    def stop(self):
        self._process.kill()
        self._process.communicate()


def cross(project, old, deploy, after_each_step=lambda: None):
    """Five phases, one deploy and a rollback of the flip, under both versions' traffic."""
    expected = {f"seed {n}": f"{n}@seed.example" if n % 10 else None for n in range(40)}
    for name, email in expected.items():
        old.put(name, email)
    untouched = (name for name, email in list(expected.items()) if email)
    serving = [old]

    def exchange():
        """Each version changes, erases and saves again rows that the other one then reads."""
        for version in serving:
            version.served()
            changes = {next(untouched): f"{len(expected)}@é.example", f"seed +{len(expected)}": "+"}
            if len(serving) == 2:
                changes[next(untouched)] = None
            for name, email in changes.items():
                version.put(name, email)
            expected.update(changes)
            for name in ("seed 39", "seed 0", *changes):
                version.resave(name)
            for reader in serving:
                assert reader.emails("seed") == expected
        after_each_step()

    def step(*command):
        project.run(*command)
        exchange()

    project.db.track_statements()
    old.serve("old", "everyday")
    step("add-columns")
    step("dual-write")
    step("backfill")
    new = deploy()
    assert new.emails("seed") == expected
    new.serve("new", "everyday", "advanced")
    serving.append(new)
    changes = {"seed 38": None, "seed 37": "bulk"}
    new.bulk_put(changes)
    expected.update(changes)
    exchange()
    step("flip")
    step("rollback", "--yes")
    project.run("flip")
    serving.remove(old)
    old.served()
    assert old.emails("seed") == expected
    old.stop()
    # The gate sees the old version's last statements, and takes none of the new one's for such.
    assert project.refusal("drop", "--yes") == {"readers"}
    new.served()
    new.served()
    step("drop", "--rehearse", "--yes")  # On PostgreSQL 18, an alias can hide a reader.
    step("drop", "--yes")
    assert project.status()["phase"] == 5
    return new
