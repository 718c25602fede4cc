"""The playbook's parser and writer. Nothing here connects to anything."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from aegis_migrate.ciphers.legacy import LegacyForm
from aegis_migrate.errors import UsageError
from aegis_migrate.finding_kinds import RISKS
from aegis_migrate.playbook import durations, fields, model, parse, write

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = sorted((ROOT / "playbooks").glob("*.toml"))
SMALL = """version = 1
name = "player-pii"
[keys]
root = { file = "root.key" }
[[columns]]
table = "player"
column = "pii"
legacy.secret = { env = "PII_PASSPHRASE" }
"""
SECRET = "Tr0ub4dor"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("playbook") / "p.toml"

    def load(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return replace(parse.load(path), sha256="")

    return load


def refusal(load, content):
    with pytest.raises(UsageError) as caught:
        load(content)
    return str(caught.value)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("a." * 2000 + "b = 1", "line 9: it has more than 500 dots"),
        ("[" + '"a" . ' * 2000 + "b]", "line 9: it has more than 500 dots"),
        ("x = { " + "'#'." * 2000 + "b = 1 }", "line 9: it has more than 500 dots"),
        ("".join(f"a{n}.b.c.d.e.f = 1\n" for n in range(21_000)), "more than 100,000 dots"),
        ("#" * 2_000_000, "limit of 2 MB"),
    ],
    ids=["key", "header", "inline", "many", "large"],
)
def test_a_playbook_beyond_the_limits_is_refused_unparsed(load, more, message):
    assert message in refusal(load, SMALL + more)


@pytest.mark.parametrize("quote", ['"', "'", '"""', "'''"])
def test_dots_in_values_and_comments_are_no_depth(load, quote):
    dots = "a." * 20
    assert load(f"{SMALL}key = {quote}{dots}{quote} # it's {dots}").columns[0].key == dots


def test_every_field(load):
    playbook = load("""version = 1
        name = " all "
        accept = ["publication"]
        [keys.root]
        command = ["cat", "wrapped"]
        yubihsm = { connector = "c", auth_key = 2, wrap_key = 3, password = { env = "P" } }
        [[columns]]
        table = 'billing."Card Holder"'
        column = "pan"
        key = "cards"
        roles = ["a", "b"]
        cipher = "AEGIS-256"
        new_column = "sealed"
        reader = "opened"
        legacy.secret = { file = "k", encoding = "hex" }
        legacy.form = "raw_iv"
        legacy.iv = "0xAB CD"
        legacy.storage = "base64"
        legacy.options = "aes-cbc"
        legacy.unencrypted = "blank"
        [[columns]]
        table = "t"
        column = "c"
        reader = false
        roles = "app"
        [columns.legacy]
        secret = [{ file = "new.asc" }, { command = "cat old.asc" }]
        password = { env = "PASSWORD" }
        form = "pgp_pub"
        [backfill]
        workers = 3
        batch_rows = 50
        max_rows_per_second = 2.5
        max_replica_lag = "0"
        [cutover]
        soak = "1d"
        quiet = "90 min"
        lock_timeout = "50ms"
        lock_wait = "10m"
        replicas = ["service=standby"]
        dual_write = "application"
        """)

    def source(kind, value, encoding=""):
        return model.SecretSource(kind, value, playbook.path.parent, encoding)

    assert (playbook.name, playbook.accept) == ("all", {"publication"})
    hsm = model.YubiHsm("c", 2, 3, source("env", "P"))
    assert playbook.root == model.RootKeySource(source("command", ("cat", "wrapped")), hsm)
    assert playbook.columns == (
        model.Column(
            'billing."Card Holder"',
            "pan",
            (source("file", "k", "hex"),),
            LegacyForm("raw_iv", "base64", "aes-cbc", "abcd", "blank"),
            key="cards",
            roles=("a", "b"),
            cipher="aegis-256",
            new_column="sealed",
            reader="opened",
        ),
        model.Column(
            "t",
            "c",
            (source("file", "new.asc"), source("command", "cat old.asc")),
            LegacyForm("pgp_pub", ""),
            password=source("env", "PASSWORD"),
            roles=("app",),
            reader=False,
        ),
    )
    assert playbook.backfill == model.Backfill(3, 50, 2.5, 0)
    cutover = model.Cutover(86400, 5400, 0.05, 600, ("service=standby",), "application")
    assert playbook.cutover == cutover
    assert playbook.columns[0].secrets[0].path == playbook.path.parent / "k"


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_the_examples_load(path):
    assert parse.load(path).columns


def test_the_reference_example_shows_the_defaults(load):
    reference, small = parse.load(ROOT / "playbooks/reference.toml"), load(SMALL)
    assert (reference.backfill, reference.cutover) == (small.backfill, small.cutover)
    hsm = parse.load(ROOT / "playbooks/hsm.toml").root.hsm
    assert (hsm.token, hsm.key, hsm.pin.value) == ("aegis", "aegis-master", "HSM_PIN")


def test_the_manual_has_every_field_risk_and_example():
    page = (ROOT / "docs/playbook.md").read_text()
    names = [name for known in fields.KNOWN.values() for name in known]
    for name in (*names, *RISKS):
        assert re.search(rf"[`.\[]{name}[`.\]]", page), name
    assert [path.name for path in EXAMPLES if path.name not in page] == []


@pytest.mark.parametrize(
    ("old", "new", "line", "says"),
    [
        ("version = 1", "version = 3", 1, "needs a newer aegis-migrate"),
        ("version = 1", 'version = "1"', 1, "without quotes"),
        ("version = 1", "```toml\nversion = 1", 1, "has a code fence"),
        ("version = 1", "", 1, "`version` is missing"),
        ('name = "player-pii"', 'name = ""', 2, "not empty"),
        ('name = "player-pii"', "name = \u201cx\u201d", 2, "curly quotes"),
        ("name = ", "name\u00a0= ", 2, "no-break"),
        ("[keys]", 'accept = ["publications"]\n[keys]', 3, "Did you mean `publication`?"),
        ('"root.key"', r'"C:\keys\root.key"', 4, "single quotes"),
        ('"root.key"', '"a", env = "B"', 4, "exactly one of"),
        ('"root.key"', '"a", pkcs11 = { module = "m" }', 4, "pkcs11.token` is missing"),
        ("[[columns]]", "[columns]", 5, "double brackets"),
        ("table =", "tabel =", 6, "Did you mean `table`?"),
        ("table =", "TABLE =", 6, "Did you mean `table`?"),
        ('column = "pii"', "", 5, "`columns.column` is missing"),
        ("legacy.secret", "secret", 8, "as `legacy.secret`"),
        ('"PII_PASSPHRASE"', '"$PII_PASSPHRASE"', 8, "without $"),
        ('{ env = "PII_PASSPHRASE" }', "[]", 8, "or a list of those"),
        ("", 'accept = ["publication"]', 9, "belongs at the top"),
        ("", 'column = "again"', 9, "once"),
        ("", 'cipher = "aegis128l"', 9, "Did you mean `aegis-128l`?"),
        ("", 'legacy.form = "pgp-sym"', 9, "Did you mean `pgp_sym`?"),
        ("", 'legacy.iv = "00"', 9, "unless legacy.form"),
        ("", 'legacy.form = "raw_iv"\nlegacy.iv = "abc"', 10, "pairs of hex digits"),
        ("", 'legacy.password = { env = "P" }', 9, "only a pgp_pub"),
        ("", "roles = [1]", 9, "a list of strings"),
        ("", 'key = "a.reader = #"\nreader = 3', 10, "a string in quotes"),
        ("", '[[columns]]\ntable = "b"\ncolumn = 7\nlegacy.secret.env = "A"', 11, "a string"),
        ("", '[backfill]\nsoak = "1h"', 10, "belongs under [cutover]"),
        ("", "[backfill]\nworkers = 0", 10, "from 1 to 256"),
        ("", '[backfill]\nbatch_rows = "10"', 10, "without quotes"),
        ("", "[backfill]\nmax_rows_per_second = nan", 10, "above 0"),
        ("", "[cutover]\nsoak = 24h", 10, "go in quotes"),
        ("", "[cutover]\nsoak = 24", 10, "with its unit"),
        ("", '[cutover]\nlock_timeout = "0"', 10, "from 1ms"),
        ("", "[cutoff]", 9, "Did you mean `cutover`?"),
    ],
)
def test_an_error_gives_its_line_and_cause(load, old, new, line, says):
    message = refusal(load, SMALL.replace(old, new, 1) if old else SMALL + new)
    assert f"p.toml, line {line}: " in message
    assert says in message


@pytest.mark.parametrize(
    "text",
    [
        SMALL.replace('{ env = "PII_PASSPHRASE" }', f'"{SECRET}"'),
        SMALL.replace('{ env = "PII_PASSPHRASE" }', SECRET),
        SMALL.replace("PII_PASSPHRASE", f"{SECRET}&3"),
        SMALL.replace('env = "PII_PASSPHRASE"', f'value = "{SECRET}"'),
        SMALL.replace('{ file = "root.key" }', f'"{SECRET}"'),
        SMALL + f'{SECRET} = ""',
        SMALL + f'legacy.form = "{SECRET}"',
        SMALL + f'[cutover]\nreplicas = ["password={SECRET}"]',
        SMALL + f'[cutover]\nreplicas = ["sslpassword={SECRET}"]',
        SMALL + f'[cutover]\nreplicas = ["postgresql://app:{SECRET}@standby/app"]',
    ],
    ids=range(10),
)
def test_a_secret_is_refused_and_not_repeated(load, text):
    assert SECRET.lower() not in refusal(load, text).lower()


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_files_as_editors_save_them(load, mark, newline):
    text = SMALL.replace("player-pii", "données")
    saved = (mark + text.replace("\n", newline)).encode()
    assert load(saved) == load(text)
    assert load(saved).name == "données"


def test_an_unreadable_file(load, tmp_path):
    assert "line 2: not UTF-8" in refusal(load, SMALL.replace("player-", "é").encode("cp1252"))
    for encoding in ("utf-16", "utf-16-le", "utf-16-be"):
        assert "line 1: not UTF-8" in refusal(load, SMALL.encode(encoding))
    for path in (tmp_path, tmp_path / "absent.toml"):
        with pytest.raises(UsageError, match="Can't read the playbook"):
            parse.load(path)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *[(text, 86400) for text in ("24h", "24 h", " 24H ", "1d", "1 day", "24 hours")],
        *[("1h30m", 5400), ("1h 30m", 5400), ("1.5h", 5400), ("200ms", 0.2), ("1w", 604800)],
        *[("0", 0), ("0s", 0)],
        *[(text, None) for text in ("", "24", "h", "-1h", "1,5h", "1 month", "01:30", "1h30")],
    ],
)
def test_durations(text, seconds):
    assert durations.parse(text) == seconds


@pytest.mark.parametrize("text", ["200ms", "0s", "59s", "1m 30s", "2h", "1d 12h"])
def test_durations_are_shown_as_they_are_written(text):
    assert durations.show(durations.parse(text)) == text


ODD_VALUES = [
    *("0", "-1", "1.5", "inf", "true", '""', '" "', r'"\u0000"', '"~nobody-here/x"', "2026-01-01"),
    *("[]", "[[]]", '[""]', "[{}]", "{}", "{ file = 1 }", "{ command = [] }", '{ command = " " }'),
    *("9" * 400, "9" * 5000, "0x" + "f" * 5000, "[" * 2000),
]
TEXTS = [path.read_text() for path in EXAMPLES]


@st.composite
def mutated(draw):
    lines = draw(st.sampled_from(TEXTS)).splitlines()
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(lines) - 1))
        line = lines[at]
        cut = draw(st.integers(0, len(line)))
        value = draw(st.sampled_from(ODD_VALUES))
        choices = [
            f"{line.removeprefix('# ').split('=')[0]}= {value}",
            re.sub(r'"[^"]*"', lambda _, value=value: value, line, count=1),
            line[:cut] + draw(st.text(max_size=3)) + line[cut + 1 :],
            line.removeprefix("# "),
            draw(st.sampled_from(lines)),
            "",
        ]
        lines[at] = draw(st.sampled_from(choices))
    return "\n".join(lines).encode()


@pytest.mark.slow
@settings(max_examples=300)
@given(mutated() | st.binary(max_size=20))
@example((SMALL + "[backfill]\nmax_rows_per_second = " + "9" * 400).encode())
@example((SMALL + "[cutover]\nsoak = 0x" + "f" * 5000).encode())
@example(SMALL.replace("= 1", "= " + "9" * 5000).encode())
@example(SMALL.replace("root.key", "~nobody-here/x").encode())
@example(b"a = " + b"[" * 2000)
def test_no_mutation_gives_a_traceback(load, content):
    try:
        playbook = load(content)
    except UsageError as error:
        assert "p.toml" in str(error)
    else:
        assert all(map(str, (playbook.root.source, *playbook.columns[0].secrets)))


@settings(max_examples=50)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12))
@example("'\"\\\n[[columns]]\x7f")
def test_what_is_written_reads_back_whatever_the_names(load, odd):
    name = f'"x{odd}"'
    section = write.Section(name, name, LegacyForm(), "bytea", name, [name], roles=[name])
    section.secrets = [model.SecretSource("file", name, Path())]
    doubtful = replace(section, doubt=name)
    (column,) = load(
        write.render(write.Draft("n", [section, doubtful], write.Choice("trigger", "")))
    ).columns
    assert (column.table, column.column, column.roles) == (name, name, (name,))
    assert column.secrets[0].value == name
