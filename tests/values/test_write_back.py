"""Values that we would write back differently, and what `init` makes of awkward columns."""

import tomllib

import pytest

from schemas.helpers import BLOCKED, assert_says, column, encrypted, rejected
from support.ledger import PASSPHRASE
from support.project import create_player

VALUE = encrypted("'secret'")
TWO_SECRETS = {"secret": [{"env": "PII_PASSPHRASE"}, {"env": "OTHER"}]}
ARMOR = {"storage": "armor"}
# By column: its legacy.* fields, SQL for its first row and for the others, and the risk.
DIFFERENT = {
    "second_secret": (TWO_SECRETS, encrypted("'secret'", "other"), VALUE, "secret"),
    "phone": ({"unencrypted": "any"}, "'+49170'", VALUE, "clear"),
    "blank": ({"unencrypted": "blank"}, "''", VALUE, "clear"),
    "cast_as_hex": ({"storage": "hex"}, VALUE, VALUE, "format"),
    "header": (ARMOR, f"armor({VALUE}, '{{Key}}', '{{2}}')", f"armor({VALUE})", "format"),
    "lead": (ARMOR, f"E'v2\\n' || armor({VALUE})", f"armor({VALUE})", "format"),
}


def fill(db, rows, **columns):
    listed = ", ".join(f"({value})::text AS {name}" for name, value in columns.items())
    db.conn.execute(f"CREATE TABLE t AS SELECT n, {listed} FROM generate_series(1, {rows}) n")


def write(project, cases, **options):
    project.env["OTHER"] = "other"
    columns = [
        {"table": "t", "column": name} | {f"legacy.{k}": v for k, v in case[0].items()}
        for name, case in cases.items()
    ]
    project.write(*columns, **options)


def create(project, cases):
    choice = "CASE n WHEN 1 THEN ({})::text ELSE ({})::text END"
    fill(project.db, 3, **{name: choice.format(*case[1:3]) for name, case in cases.items()})


def test_each_difference_is_a_risk_under_either_playbook_version(project):
    create(project, DIFFERENT)
    names = {f"write-back-{case[3]}" for case in DIFFERENT.values()}
    for options, severity in [
        ({"version": 1}, "risk"),
        ({}, "risk"),
        ({"accept": names}, "accepted"),
    ]:
        write(project, DIFFERENT, **options)
        result = project.run("plan", "--json", expect=BLOCKED * (severity == "risk"))
        found = [each for each in result.json["findings"] if each["name"] in names]
        assert {each["severity"] for each in found} == {severity}
        assert sorted((f["message"].split()[6], f["name"]) for f in found) == sorted(
            (f"public.t.{name}", f"write-back-{case[3]}") for name, case in DIFFERENT.items()
        )


@pytest.mark.slow
@pytest.mark.parametrize("was_compared", [True, False])
def test_the_rollback_of_a_drop_repeats_the_check(project, was_compared):
    cases = {name: DIFFERENT[name] for name in ("second_secret", "phone")}
    create(project, cases)
    write(project, cases, accept=["write-back-secret", "write-back-clear"])
    project.to(5)
    if not was_compared:  # as after a drop by the first release
        project.db.conn.execute("UPDATE aegis_migrate.migrations SET notes = notes - 'write_back'")
    write(project, cases)
    result = project.run("rollback", "--yes", expect=BLOCKED)
    assert_says(
        result,
        'accept = ["write-back-secret:',
        'accept = ["write-back-clear:',
    )
    assert ("1 of 3 sampled values" in result.text) == was_compared
    assert project.status()["phase"] == 5
    write(project, cases, accept=["write-back-secret", "write-back-clear"])
    project.back_to(4)
    read = f"SELECT pgp_sym_decrypt(phone::bytea, '{PASSPHRASE}') FROM t ORDER BY n"
    assert column(project.db, read) == ["+49170", "secret", "secret"]


def with_iv(text, iv="'Zq81kd0PmxV3uRt7'"):
    return f"encode(encrypt_iv(convert_to({text}, 'UTF8'), '{PASSPHRASE}', {iv}, 'aes'), 'base64')"


def test_init_asks_for_one_iv_and_plan_refuses_to_take_it_for_a_prefix(project):
    long = "md5(n::text) || ' and some more'"
    mixed = "translate(md5(n::text), 'abcdef01', 'жß鍵éあ€ü😀')"
    fill(project.db, 40, short=with_iv("'x' || n"), long=with_iv(long), mixed=with_iv(mixed))
    result = project.run("init", "-p", "found.toml")
    assert_says(result, *(f"legacy.iv for public.t.{name}." for name in ("short", "long", "mixed")))
    legacy = {"form": "raw_iv", "iv": "prefix", "storage": "base64"}
    write(project, {"long": [legacy], "mixed": [legacy]})
    found = project.run("plan", "--json", expect=BLOCKED).json["findings"]
    assert sum(each["name"] == "wrong-iv" for each in found) == 2


def test_whatever_dearmor_takes_is_found_and_a_wrong_key_is_called_so(project):
    value = f"CASE n WHEN 9 THEN {encrypted('n::text', 'older')} ELSE {VALUE} END"
    fill(project.db, 9, v=f"E'\\n' || armor({value})", w=f"E'Zoë\\n' || armor({value}) || 'bye'")
    project.run("init", "-p", "found.toml")
    found = tomllib.loads((project.folder / "found.toml").read_text())["columns"]
    assert [each["legacy"]["storage"] for each in found] == ["armor", "armor"]
    write(project, {"v": [ARMOR], "w": [ARMOR]}, accept=["write-back-format"])
    project.to(2)
    project.run("backfill")
    assert list(rejected(project).values()) == ["Wrong key or corrupt data"] * 2


def test_init_names_the_column_that_seems_to_choose_the_secret(project):
    value = f"CASE n % 2 WHEN 0 THEN {VALUE} ELSE {encrypted('n::text', 'other')} END"
    fill(project.db, 12, shop="n % 4", colour="n % 3", v=value)
    project.env["OTHER"] = "other"
    project.run("init", "-p", "found.toml", "--secret-env=PII_PASSPHRASE", "--secret-env=OTHER")
    comments = (project.folder / "found.toml").read_text().replace("\n# ", " ")
    assert "In the sample, shop decides the secret" in comments


def test_a_value_with_another_prefix_is_not_taken_for_plaintext_by_init(project):
    fill(project.db, 9, v=f"'enc:v' || 1 + n / 9 || ':' || encode({VALUE}, 'base64')")
    project.run("init", "-p", "found.toml")
    (found,) = tomllib.loads((project.folder / "found.toml").read_text())["columns"]
    assert (found["legacy"]["prefix"], found["legacy"].get("unencrypted")) == ("enc:v1:", None)


def test_a_second_secret_is_a_risk_though_the_sample_does_not_need_it(project):
    create_player(project.db)
    project.env["OTHER"] = "other"
    project.write({"legacy.secret": TWO_SECRETS["secret"]})
    refusal = project.run("add-columns", expect=3)
    assert_says(refusal, "has several secrets", 'accept = ["write-back-secret:')
