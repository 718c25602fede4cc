"""A user's folder, with a playbook and a root key, and the CLI run in it."""

import io
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache
from unittest import mock

import typer.main

from aegis_migrate import cli
from support.ledger import PASSPHRASE

PLAYER_PII = {"table": "public.player", "column": "pii", "key": "pii"}
# Typer builds the whole tree of commands for each call, which takes longer than most commands.
_command_tree = cache(typer.main.get_command)


@dataclass
class Result:
    code: int
    out: str
    err: str
    refused_by: frozenset = frozenset()  # gates and findings; known only in this process

    @property
    def text(self):
        return self.err + self.out

    @property
    def json(self):
        return json.loads(self.out)


class Project:
    """`env` holds what the CLI is given beyond our own environment, and may be edited."""

    def __init__(self, folder, db):
        self.folder = folder
        self.db = db
        self.env = {"AEGIS_MIGRATE_DSN": db.dsn, "PII_PASSPHRASE": PASSPHRASE}
        self.playbook = folder / "aegis-migrate.toml"
        # Most tests start from an empty table, or use one passphrase throughout.
        self.always_accepted = ["empty-sample", "shared-secret"]
        self._processes = []
        (folder / "root.key").write_text(db.server.root_key.hex() + "\n")
        self.write()

    def write(
        self, *columns, name="player-pii", version=2, root=None, accept=(), backfill=None, **cutover
    ):
        """Write the playbook. A column is a dict of what differs from `player.pii`."""
        cutover = {"soak": "0s", "quiet": "0s", "lock_wait": "20s"} | cutover
        accept = [*accept, *self.always_accepted]
        lines = _fields({"version": version, "name": name, "accept": accept})
        lines += ["[keys]", *_fields({"root": root or {"file": "root.key"}})]
        for column in columns or [{}]:
            fields = PLAYER_PII | {"legacy.secret": {"env": "PII_PASSPHRASE"}} | column
            lines += ["[[columns]]", *_fields(fields)]
        lines += ["[backfill]", *_fields({"workers": 1} | (backfill or {}))]
        lines += ["[cutover]", *_fields(cutover)]
        self.playbook.write_text("\n".join(lines) + "\n")
        return self

    def run(self, *args, expect=0, stdin="", main=cli.main):
        """Run the CLI in this process, which saves its start-up. `expect=None` takes any code."""
        out, err = io.StringIO(), io.StringIO()
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        code = 0
        with (
            chdir(self.folder),
            mock.patch.dict(os.environ, self.env),
            mock.patch.object(sys, "argv", ["aegis-migrate", *map(str, args)]),
            mock.patch.object(sys, "stdin", io.StringIO(stdin)),
            mock.patch.object(typer.main, "get_command", _command_tree),
            mock.patch.object(cli.output, "fail", wraps=cli.output.fail) as fail,
            redirect_stdout(out),
            redirect_stderr(err),
        ):
            try:
                main()
            except SystemExit as end:
                code = end.code or 0
            finally:
                for number, handler in handlers.items():
                    signal.signal(number, handler)
        if cli.Interrupted.seen:  # meant for pytest, not for the command
            raise KeyboardInterrupt
        names = getattr(fail.call_args.args[0], "names", ()) if fail.called else ()
        return _checked(Result(code, out.getvalue(), err.getvalue(), frozenset(names)), expect)

    def refusal(self, *args):
        """The names of the gates and findings that refuse this command."""
        return self.run(*args, expect=3).refused_by

    def findings(self):
        """The names of all that `plan` finds."""
        return {each["name"] for each in self.run("plan", "--json", expect=None).json["findings"]}

    def start(self, *args, prefix=()):
        """Start the CLI as a process, in a group of its own with its workers."""
        process = Running(
            [*prefix, sys.executable, "-m", "aegis_migrate", *map(str, args)],
            cwd=self.folder,
            env=os.environ | self.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        )
        self._processes.append(process)
        return process

    def to(self, phase):
        return self.run("run", "--to", phase, "--yes")

    def back_to(self, phase):
        return self.run("rollback", "--to", phase, "--yes")

    def see_old_readers_stop(self):
        """Tries phase 5 once: the gate refuses when it first sees the old version's SQL."""
        result = self.run("run", "--to", 5, "--yes", expect=None)
        assert result.code == 0 or result.refused_by == {"readers"}, result.text

    def status(self):
        return self.run("status", "--json").json

    def schema(self, *options):
        """The user's part of the schema, as pg_dump has it."""
        return self.dump("--schema-only", "--schema=public", *options)

    def dump(self, *options):
        command = [self.db.server.bin("pg_dump"), "--dbname", self.db.dsn, *options]
        env = os.environ | {"PGOPTIONS": self.db.options_of_observer}
        text = subprocess.run(command, check=True, capture_output=True, text=True, env=env).stdout
        text = re.sub(r"pg_attver=\d+", "pg_attver", text)  # some builds stamp each column
        return "\n".join(line for line in text.splitlines() if "restrict " not in line)

    def close(self):
        for process in self._processes:
            if process.poll() is None:
                process.kill_group()
            process.communicate()


class Running(subprocess.Popen):
    def finish(self, expect=0, timeout=120):
        out, err = self.communicate(timeout=timeout)
        return _checked(Result(self.returncode, out, err), expect)

    def freeze(self):
        self.send_signal(signal.SIGSTOP)

    def kill_group(self):
        os.killpg(self.pid, signal.SIGKILL)
        self.wait()


def _checked(result, expect):
    assert "Traceback" not in result.text, result.text
    assert expect is None or result.code == expect, f"exit code {result.code}:\n{result.text}"
    return result


def _fields(fields):
    return [f"{name} = {_toml(value)}" for name, value in fields.items() if value is not None]


def _toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(_fields(value)) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def create_player(db, rows=50, options="s2k-count=1024", table="player"):
    """A table whose row n holds 'secret n'. The options make it cheap to load."""
    db.conn.execute(f"CREATE TABLE {table} (id bigint PRIMARY KEY, note text, pii bytea)")
    db.conn.execute(
        f"INSERT INTO {table} SELECT n, 'note', pgp_sym_encrypt('secret ' || n, %s, %s)"
        " FROM generate_series(1, %s::int) n",
        (PASSPHRASE, options, rows),
    )


def legacy_plaintext(db, id):
    return db.one("SELECT pgp_sym_decrypt(pii, %s) FROM player WHERE id = %s", (PASSPHRASE, id))


def new_plaintext(db, id):
    return db.one("SELECT aegis_decrypt(pii_aegis, 'pii') FROM player WHERE id = %s", (id,))


def write_legacy(conn, id, plaintext):
    query = "UPDATE player SET pii = pgp_sym_encrypt(%s, %s, 's2k-count=1024') WHERE id = %s"
    conn.execute(query, (plaintext, PASSPHRASE, id))


def write_past_trigger(db, assignments, params=None):
    """Write as a worker does, so that no trigger sees it and no stamp changes."""
    with db.conn.transaction():
        db.conn.execute("SET LOCAL aegis_migrate.worker = 'on'")
        db.conn.execute(f"UPDATE player SET {assignments}", params)
