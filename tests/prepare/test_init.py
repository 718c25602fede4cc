"""`init` on databases that real pgcrypto filled."""

import re
import subprocess
import tempfile

import pytest

from aegis_migrate.ciphers.legacy import LegacyForm
from aegis_migrate.playbook import parse
from support import need
from support.ledger import PASSPHRASE
from support.project import create_player

VALUE = "'the secret of player ' || n"
BYTES = f"convert_to({VALUE}, 'UTF8')"
CHEAP = "s2k-count=1024"
KEY = f"'{PASSPHRASE}'"


def sym(options=CHEAP, key=KEY):
    return f"pgp_sym_encrypt({VALUE}, {key}, '{options}')"


@pytest.fixture
def blank(project):
    """A folder with neither a playbook nor a root key."""
    project.playbook.unlink()
    (project.folder / "root.key").unlink()
    return project


def fill(db, table="t", rows=30, **columns):
    listed = ", ".join(f"{value} AS {name}" for name, value in columns.items())
    db.conn.execute(f"CREATE TABLE {table} AS SELECT n, {listed} FROM generate_series(1, {rows}) n")


def columns_of(project):
    return {column.column: column for column in parse.load(project.playbook).columns}


def accept(project, risk):
    project.playbook.write_text(f'accept = ["{risk}"]\n{project.playbook.read_text()}')


def plan_with_the_servers_key(project, expect=0):
    (project.folder / "root.key").write_text(project.db.server.root_key.hex())
    return project.run("plan", "--json", expect=expect).json


def pgp(storage="", options=CHEAP, form="pgp_sym", unencrypted="reject"):
    return LegacyForm(form, storage, options, "", unencrypted)


KINDS = {
    "usual": (sym(""), pgp(options="")),
    "hibernate": (f"{sym()}::varchar(255)", pgp()),
    "hexed": (f"upper(encode({sym()}, 'hex'))", pgp("hex")),
    "escaped": (f"encode({sym()}, 'escape')", pgp()),
    "based": (f"encode({sym()}, 'base64')", pgp("base64")),
    "armored": (f"armor({sym()})", pgp("armor")),
    "text_in_bytea": (f"convert_to({sym()}::text, 'UTF8')", pgp("text")),
    "bytes": (f"pgp_sym_encrypt_bytea({BYTES}, {KEY}, '{CHEAP}')", pgp(form="pgp_sym_bytea")),
    **{
        f"options_{number}": (sym(options), pgp(options=options))
        for number, options in enumerate(
            [
                f"cipher-algo=aes256, {CHEAP}, compress-algo=1",
                "s2k-mode=1, sess-key=1, compress-algo=2, unicode-mode=1",
                "cipher-algo=3des, s2k-mode=0, s2k-digest-algo=md5, disable-mdc=1",
                f"{CHEAP}, unicode-mode=1",
            ]
        )
    },
    "blanks": (f"CASE WHEN n % 3 = 0 THEN '' ELSE {sym()} END", pgp(unencrypted="blank")),
    "strays": (
        f"CASE WHEN n % 3 = 0 THEN 'a@example.com' ELSE {sym()}::text END",
        pgp(unencrypted="any"),
    ),
    "mixed_storage": (
        f"CASE WHEN n = 1 THEN encode({sym()}, 'base64') ELSE {sym()}::text END",
        pgp(),
    ),
    "raw": (f"encrypt({BYTES}, {KEY}, 'aes')", LegacyForm("raw", "", "aes")),
    "raw_ecb": (
        f"encode(encrypt({BYTES}, {KEY}, 'aes-ecb'), 'base64')",
        LegacyForm("raw", "base64", "aes-ecb"),
    ),
    "raw_armored": (f"armor(encrypt({BYTES}, {KEY}, 'aes'))", LegacyForm("raw", "armor", "aes")),
}
NOT_ENCRYPTED = {
    "prose": VALUE,
    "status": "'PENDINGORDERSENT'::text",
    "phone": "(4000000000000000 + n)::text",
    "image": "gen_random_bytes(100 + n)",
    "digest": "sha256(n::text::bytea)",
    "checksum": "md5(n::text)",
}


def test_every_kind_is_recognised_and_then_migrates(blank):
    fill(blank.db, **{name: sql for name, (sql, _) in KINDS.items()}, **NOT_ENCRYPTED)
    before = blank.dump()
    result = blank.run("init")
    assert blank.dump() == before
    found = {name: column.legacy for name, column in columns_of(blank).items()}
    assert found == {name: form for name, (_, form) in KINDS.items()}
    assert re.findall(r"t\.(\w+): raw .*\?", result.out) == ["digest", "checksum"]
    assert PASSPHRASE not in result.text + blank.playbook.read_text()
    accept(blank, "write-back-clear")
    assert plan_with_the_servers_key(blank)["ready"]
    blank.db.conn.execute("DELETE FROM t WHERE n <> 2")
    blank.run("run", "--yes", "--workers", 1)
    for name in ("bytes", "raw", "armored"):
        opened = blank.db.one(f"SELECT aegis_decrypt({name}_aegis, 'public.t.{name}') FROM t")
        assert opened == "the secret of player 2"


def test_the_printed_steps_lead_to_a_working_plan(blank):
    create_player(blank.db)
    del blank.env["PII_PASSPHRASE"]
    steps = blank.run("init", "-p", "my.toml").out.split("Next:")[1]
    blank.env[re.search(r"export (\w+)", steps)[1]] = PASSPHRASE
    keys_init, plan = (line.split() for line in re.findall(r"\d\. aegis-migrate (.*)", steps))
    blank.run(*keys_init)
    assert "pg_aegis.key_file" in blank.run(*plan, expect=3).out
    server, original = blank.db.server, list(blank.db.server.root_keys)
    try:
        made = bytes.fromhex((blank.folder / "root.key").read_text().split()[-1])
        server.install_root_keys([*original, made])
        assert "Ready. Next: aegis-migrate add-columns -p my.toml" in blank.run(*plan).out
    finally:
        server.install_root_keys(original)


def test_without_a_secret_the_header_still_tells_and_raw_is_only_listed(blank):
    fill(blank.db, a=sym(f"cipher-algo=aes256, {CHEAP}, compress-algo=1"), b=KINDS["raw"][0])
    del blank.env["PII_PASSPHRASE"]
    assert "t.b: raw in bytea (aes)?" in blank.run("init").out
    assert {n: c.legacy.options for n, c in columns_of(blank).items()} == {
        "a": f"cipher-algo=aes256, {CHEAP}"
    }
    assert '# column = "b"' in blank.playbook.read_text()


def test_each_column_gets_the_secrets_that_open_it(blank):
    old, key = sym(key="'old one'"), "ab" * 16
    fill(
        blank.db,
        both_=f"CASE WHEN n > 20 THEN {old} ELSE {sym()} END",
        other=sym(key="'unknown'"),
        raw=rf"encrypt({BYTES}, '\x{key}', 'aes')",
    )
    (blank.folder / "old.txt").write_bytes(b"\xef\xbb\xbfold one\r\n")
    blank.env["RAW_KEY"] = key.upper()
    given = ["--secret-env", "PII_PASSPHRASE", "--secret-env", "RAW_KEY"]
    result = blank.run("init", *given, "--secret-file", "old.txt")
    assert {
        n: [(s.value, s.encoding) for s in c.secrets] for n, c in columns_of(blank).items()
    } == {
        "both_": [("PII_PASSPHRASE", ""), ("old.txt", "")],
        "other": [("T_OTHER_PASSPHRASE", "")],
        "raw": [("RAW_KEY", "hex")],
    }
    assert "export T_OTHER_PASSPHRASE" in result.out
    blank.env["T_OTHER_PASSPHRASE"] = "unknown"
    accept(blank, "write-back-secret")
    assert plan_with_the_servers_key(blank)["ready"]


def test_default_options_and_repeated_values_raise_no_doubt(blank):
    fill(blank.db, rows=12, c=sym(""))
    blank.db.conn.execute("INSERT INTO t SELECT * FROM t")
    out = blank.run("init").out
    assert "24 of 24 sampled values are such messages, and 24 of them decrypt.\n\n" in out


def test_a_wrong_passphrase_is_said_to_be(blank):
    create_player(blank.db)
    blank.env["PII_PASSPHRASE"] = "not it"
    assert "Correct the passphrase in the variable PII_PASSPHRASE" in blank.run("init").out


def test_a_missing_iv_is_asked_for(blank):
    fill(blank.db, c=rf"encrypt_iv({BYTES}, {KEY}, '\x{'91' * 16}', 'aes')")
    assert "Fill in legacy.iv for public.t.c" in blank.run("init").out
    assert "legacy.iv` is missing" in blank.run("plan", expect=2).err
    text = blank.playbook.read_text()
    blank.playbook.write_text(
        text.replace('# legacy.iv = "<hex digits>', 'legacy.iv = "' + "91" * 16)
    )
    assert plan_with_the_servers_key(blank)["ready"]


def test_a_public_key_column(blank):
    with tempfile.TemporaryDirectory() as home:
        gpg = [need("gpg"), "--homedir", home, "--batch", "--pinentry-mode", "loopback"]

        def run(*arguments, stdin=b""):
            return subprocess.run([*gpg, *arguments], input=stdin, check=True, capture_output=True)

        try:
            recipe = b"%no-protection\nKey-Type: RSA\nKey-Length: 1024\nSubkey-Type: RSA\n"
            run("--gen-key", stdin=recipe + b"Subkey-Length: 1024\nName-Real: Test key\n")
            public, private = run("--export").stdout, run("--export-secret-keys", "--armor").stdout
        finally:
            subprocess.run([need("gpgconf"), "--homedir", home, "--kill", "gpg-agent"], check=True)
    fill(blank.db, rows=5, c=rf"pgp_pub_encrypt_bytea({BYTES}, '\x{public.hex()}')")
    assert "Save the private key" in blank.run("init").out
    assert columns_of(blank)["c"].legacy.form == "pgp_pub"
    blank.playbook.unlink()
    (blank.folder / "key.asc").write_bytes(private)
    assert "5 of them decrypt" in blank.run("init", "--secret-file", "key.asc").out
    assert columns_of(blank)["c"].legacy.form == "pgp_pub_bytea"
    assert plan_with_the_servers_key(blank)["ready"]


def test_odd_names_partitions_and_sparse_columns(blank):
    table = '"Bill ing"."Card\'s ""%"""'
    blank.db.conn.execute(f"""
        CREATE SCHEMA "Bill ing";
        CREATE TABLE {table} (n int, "PAN é" bytea) PARTITION BY RANGE (n);
        CREATE TABLE part PARTITION OF {table} DEFAULT;
        INSERT INTO part SELECT n, {sym()} FROM generate_series(1, 5) n""")
    sparse = f"CASE WHEN n = 2500 THEN {sym()} END"
    fill(blank.db, "wide", 3000, padding="repeat('x', 1500)", sparse=sparse, unused="NULL::bytea")
    assert "wide.unused: the sample has no values" in blank.run("init").out
    tables = {name: column.table for name, column in columns_of(blank).items()}
    assert tables == {'"PAN é"': table, "sparse": "public.wide"}
    assert plan_with_the_servers_key(blank)["ready"]
    for number, pattern in enumerate([table, "Bill ing.*"]):
        assert "Sampled 1 table " in blank.run("init", "-p", number, "--table", pattern).out
    assert "name its parent" in blank.run("init", "-p", "x", "--table", "part", expect=2).err


def test_a_key_is_proposed_only_for_roles_that_read_the_plaintext_today(blank):
    db = blank.db
    create_player(db)
    create_player(db, table="staff")
    decrypt = f"SELECT pgp_sym_decrypt(pii, {KEY}) FROM"
    statements = {
        "app": f"{decrypt} player",
        "report": "SELECT pii FROM player",
        "guesser": f"{decrypt} player WHERE false",
        "elsewhere": f"{decrypt} staff",
        "masked": "SELECT initial(1)",
        "intake": f"UPDATE player SET pii = pgp_sym_encrypt('a', {KEY})",
    }
    db.conn.execute(f"""CREATE FUNCTION initial(int) RETURNS text LANGUAGE sql SECURITY DEFINER
        AS $$ SELECT left(pgp_sym_decrypt(pii, {KEY}), 1) FROM player WHERE id = $1 $$""")
    db.track_statements()
    roles = []
    for name, statement in statements.items():
        roles.append(role := db.create_role(name))
        db.conn.execute(f"GRANT SELECT, UPDATE ON player, staff TO {role}")
        db.connect(role).execute(statement)
    blank.run("init", "--table", "player", "--plain", "player.note")
    assert columns_of(blank)["pii"].roles == (roles[0],)
    assert sorted(columns_of(blank)["note"].roles) == sorted(roles)


@pytest.mark.slow
def test_tables_that_cannot_be_read_are_reported(blank):
    db, role = blank.db, blank.db.create_role()
    for table in ("player", "hidden", "filtered", "locked"):
        create_player(db, 5, table=table)
    db.conn.execute(f"""GRANT SELECT ON player, filtered, locked TO {role};
        ALTER TABLE filtered ENABLE ROW LEVEL SECURITY""")
    db.conn.execute('CREATE SCHEMA "user"')
    create_player(db, 5, table='"user".both')
    db.conn.execute('ALTER TABLE "user".both ENABLE ROW LEVEL SECURITY')
    locker = db.connect()
    locker.execute("BEGIN; LOCK TABLE locked")
    out = blank.run("init", "--dsn", db.dsn_as(role), expect=3).out
    assert "public.hidden: this role may not read it" in out
    assert re.search(r"public.filtered: .*row-level security", out)
    assert "public.locked: another transaction has it locked" in out
    assert [column.table for column in parse.load(blank.playbook).columns] == ["public.player"]
    written = blank.playbook.read_text()
    assert all(
        line in written for line in out.split("Not searched:")[1].split("\n\n")[0].split("\n")
    )

    for remedy in re.findall("run: (.*)", written):
        db.conn.execute(remedy)
    locker.execute("COMMIT")
    blank.playbook.unlink()
    blank.run("init", "--dsn", db.dsn_as(role))
    assert len(parse.load(blank.playbook).columns) == 5


def test_no_key_is_proposed_for_a_role_that_stands_for_everyone(blank):
    db = blank.db
    create_player(db, 5)
    names = ("canonical", "anon", "web_anon", "authenticated", "readers", "browser")
    app, anon, _, _, group, configured = roles = [db.create_role(name) for name in names]
    db.conn.execute(f"""GRANT SELECT ON player TO {", ".join(roles)}; GRANT {group} TO {anon};
        ALTER DATABASE {db.name} SET pgrst.db_anon_role = '{configured}'""")
    db.track_statements()
    for role in roles:
        db.connect(role).execute(f"SELECT pgp_sym_decrypt(pii, {KEY}) FROM player")
    blank.run("init")
    assert columns_of(blank)["pii"].roles == (app,)
    assert anon in blank.playbook.read_text()
    blank.playbook.write_text(blank.playbook.read_text().replace(f'"{app}"', f'"{anon}"'))
    assert "open-role" in [each["name"] for each in plan_with_the_servers_key(blank, 3)["findings"]]


def test_a_copy_gets_the_key_of_its_source(blank):
    db = blank.db
    for table in ("player", "history", "archive", "unrelated"):
        create_player(db, 2, table=table)
    db.conn.execute("""ALTER TABLE history DROP CONSTRAINT history_pkey;
        ALTER TABLE archive RENAME pii TO old_pii;
        CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO history SELECT OLD.*; RETURN NULL; END';
        CREATE TRIGGER audit AFTER UPDATE ON player FOR EACH ROW EXECUTE FUNCTION audit();
        CREATE PROCEDURE put_away() LANGUAGE sql AS 'INSERT INTO archive SELECT * FROM history'""")
    blank.run("init")
    keys = {each.table: each.key for each in parse.load(blank.playbook).columns}
    assert keys.pop("public.unrelated") is None
    assert list(keys.values()) == ["public.player.pii"] * 3
    assert plan_with_the_servers_key(blank)["ready"]


def test_a_column_that_is_migrating_is_left_out(project):
    create_player(project.db, 5)
    project.to(2)
    project.db.conn.execute("ALTER TABLE player ADD more bytea; UPDATE player SET more = pii")
    (project.folder / "root.key").unlink()
    out = project.run("init", "-p", "more.toml").out
    assert "public.player.pii: the migration player-pii has it" in out
    assert "already uses" in out
    assert "keys init" not in out
    assert [each.column for each in parse.load(project.folder / "more.toml").columns] == ["more"]


def test_it_writes_nothing_when_it_should_not(project):
    before = project.playbook.read_bytes()
    assert "never overwrites" in project.run("init", expect=2).err
    assert project.playbook.read_bytes() == before
    project.playbook.unlink()
    fill(
        project.db,
        **NOT_ENCRYPTED,
        mail=f"CASE WHEN n = 1 THEN armor({sym(key='$$k$$')}) ELSE 'hi' END",
    )
    result = project.run("init", expect=1)
    assert "Found no pgcrypto column" in result.err
    assert "most of its values are not encrypted" in result.out
    for option in ("--secret-env", "--secret-file"):
        assert "hunter2" not in project.run("init", option, "hunter2", expect=2).text
    assert "no folder" in project.run("init", "-p", "absent/p.toml", expect=2).err
    assert not project.playbook.exists()


def test_application_mode_is_chosen_only_when_asked_for(make_server, make_db, make_project):
    project = make_project(make_db(server=make_server(extension=False)))
    create_player(project.db, 5)
    project.playbook.unlink()
    assert "extension install" in project.run("init").out
    assert 'dual_write = "trigger"' in project.playbook.read_text()
    assert 'dual_write = "application"' in project.run("plan", expect=3).out
    assert "extension install" in project.run("doctor", expect=3).out
    project.playbook.unlink()
    assert "'application'" in project.run("init", "--dual-write", "app", expect=2).text
    assert "extension install" not in project.run("init", "--dual-write", "application").out
    report = project.run("plan", "--json").json
    assert (report["dual_write"], report["access"]["keys"]) == ("application", [])
    assert "not needed in application mode" in project.run("doctor").out
