"""Reads and checks a playbook."""

import hashlib
import re
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

from aegis_migrate import files
from aegis_migrate.ciphers import storage
from aegis_migrate.ciphers.envelope import CIPHERS
from aegis_migrate.ciphers.legacy import (
    FORMS,
    IV_PREFIX,
    NO_FORM,
    PLAINTEXTS,
    UNENCRYPTED,
    LegacyForm,
)
from aegis_migrate.errors import UsageError
from aegis_migrate.finding_kinds import KINDS, RISKS
from aegis_migrate.playbook import limits, model
from aegis_migrate.playbook.fields import KNOWN, Fields, nearest

_SOURCES = ("file", "env", "command")
_SOURCE_EXAMPLE = '{ env = "NAME" }, { file = "path" } or { command = "..." }'


def load(path: Path) -> model.Playbook:
    top, digest = _read(path)
    top.allow()
    top.require("version", "version = 2")
    version = top.values["version"]
    if version not in (1, 2) or version is True:  # the two mean the same
        raise top.wrong(
            "version", "1 or 2, without quotes; a later one needs a newer aegis-migrate"
        )
    top.require("name", 'name = "player-pii"')
    keys = top.table("keys")
    keys.allow()
    keys.require("root", '[keys] root = { file = "root.key" }')
    return model.Playbook(
        path=path,
        sha256=digest,
        name=top.text("name").strip(),
        root=_root(keys),
        columns=_columns(top),
        backfill=_backfill(top.table("backfill")),
        cutover=_cutover(top.table("cutover")),
        accept=_accept(top),
    )


def _accept(top: Fields) -> frozenset[str]:
    for entry in (accept := top.texts("accept")):
        name, colon, about = entry.partition(":")
        if name in KINDS and name not in RISKS:
            remedy = "Take it out. `aegis-migrate plan` gives the finding's remedy."
            raise top.error("accept", f"`{name}` is not a risk, so it can't be accepted.", remedy)
        if name not in RISKS or (colon and not about):
            risks = f'a list of "name" or "name:object", with these names: {", ".join(RISKS)}'
            raise top.wrong("accept", risks, "" if name in RISKS else nearest(name, RISKS))
    return frozenset(accept)


def _read(path: Path) -> tuple[Fields, str]:
    try:
        raw = files.read(path, limits.MAX_MEGABYTES, limits.SPLIT)
    except OSError as error:
        raise UsageError(
            f"Can't read the playbook {path}: {error.strerror}.",
            "Name one with --playbook, or write one with `aegis-migrate init`.",
        ) from None
    text = files.text(raw, path)
    limits.check_depth(path, text)
    lines = text.split("\n")
    try:
        return Fields(tomllib.loads(text), path, lines), hashlib.sha256(raw).hexdigest()
    except tomllib.TOMLDecodeError as error:
        raise _syntax_error(path, lines, str(error)) from None
    except (ValueError, RecursionError):
        raise UsageError(
            f"{path} is not a playbook: it has a number too long, or brackets too deep, to read."
        ) from None


def _syntax_error(path: Path, lines: list[str], message: str) -> UsageError:
    found = re.search(r"at line (\d+)", message)
    number = int(found[1]) if found else len(lines)
    line = lines[number - 1]
    remedy = 'Strings and durations go in quotes, as in soak = "24h".'
    if pasted := files.pasted(line, number):
        remedy = pasted
    elif "\\" in line:
        remedy = "Put a string with backslashes in single quotes."
    elif re.match(r"Cannot (overwrite|declare)|Duplicate", message):
        remedy = "Give each field and [section] once. Each column begins with [[columns]]."
    cause = message.split(" (at ")[0]
    return UsageError(f"{path}, line {number}: not valid TOML: {cause}.", remedy)


def _source(parent: Fields, name: str, value: object, *extra: str) -> model.SecretSource:
    if not isinstance(value, dict):
        raise parent.error(
            name,
            f"`{parent.prefix}{name}` must say where the secret is: a playbook holds none.",
            f"Write {_SOURCE_EXAMPLE}.",
        )
    fields = parent.child(name, value)
    fields.allow(*_SOURCES, *extra)
    kinds = [kind for kind in _SOURCES if kind in fields]
    if len(kinds) != 1:
        raise parent.wrong(name, f"exactly one of {_SOURCE_EXAMPLE}")
    kind = kinds[0]
    is_list = kind == "command" and isinstance(value[kind], list) and value[kind]
    where = fields.texts(kind) if is_list else fields.text(kind).strip()
    if kind == "env" and not re.fullmatch(r"[A-Za-z_]\w*", str(where)):
        raise fields.wrong(kind, "a variable's name, without $, and not its value")
    encoding = fields.choice("encoding", ("hex", "base64"), "")
    return model.SecretSource(kind, where, parent.path.absolute().parent, encoding)


def _root(keys: Fields) -> model.RootKeySource:
    source = _source(keys, "root", keys.values["root"], "pkcs11", "yubihsm")
    root = keys.table("root")
    if "pkcs11" in root and "yubihsm" in root:
        raise keys.wrong("root", "wrapped by pkcs11 or by yubihsm, not both")
    if "pkcs11" in root:
        return model.RootKeySource(source, _pkcs11(root.table("pkcs11"), source.folder))
    if "yubihsm" in root:
        return model.RootKeySource(source, _yubihsm(root.table("yubihsm")))
    return model.RootKeySource(source)


def _pkcs11(fields: Fields, folder: Path) -> model.Pkcs11:
    fields.allow("module", "token", "key", "pin")
    fields.require("module", 'module = "/usr/lib/softhsm/libsofthsm2.so"')
    fields.require("token", 'token = "the token\'s label"')
    fields.require("key", 'key = "the master key\'s label"')
    fields.require("pin", 'pin = { env = "HSM_PIN" }')
    pin = _source(fields, "pin", fields.values["pin"])
    module = folder / fields.text("module")
    return model.Pkcs11(module, fields.text("token"), fields.text("key"), pin)


def _yubihsm(fields: Fields) -> model.YubiHsm:
    fields.allow("connector", "auth_key", "wrap_key", "password")
    fields.require("connector", 'connector = "http://localhost:12345"')
    fields.require("wrap_key", "wrap_key = 100")
    fields.require("password", 'password = { env = "HSM_PASSWORD" }')
    return model.YubiHsm(
        fields.text("connector"),
        fields.whole("auth_key", 1, 1, 0xFFFF),
        fields.whole("wrap_key", 0, 1, 0xFFFF),
        _source(fields, "password", fields.values["password"]),
    )


def _columns(top: Fields) -> tuple[model.Column, ...]:
    top.require("columns", "a [[columns]] section for each encrypted column")
    entries = top.values["columns"]
    if not isinstance(entries, list) or not entries:
        raise top.wrong("columns", "one or more [[columns]] sections, in double brackets")
    starts = [n for n, line in enumerate(top.lines) if re.match(r"\s*\[\[\s*columns\s*]]", line)]
    defaults = top.table("defaults")
    defaults.allow(*KNOWN["columns."])
    defaults.table("legacy").allow(*KNOWN["columns.legacy."])
    sections = (
        top.child("columns", entry, starts[index] if index < len(starts) else None)
        for index, entry in enumerate(entries)
    )
    return tuple(_column(_with_defaults(each, defaults.values)) for each in sections)


def _with_defaults(fields: Fields, defaults: dict[str, Any]) -> Fields:
    """A column that is born sealed, or plain, takes none of the defaults for pgcrypto."""
    values, own = defaults | fields.values, fields.table("legacy").values
    if "legacy" in fields:
        is_plain = str(own.get("form")).strip().lower() == "plain"
        values["legacy"] = own if is_plain else defaults.get("legacy", {}) | own
    for given, other in (("type", "legacy"), ("legacy", "type")):
        if given in fields and other not in fields:
            values.pop(other, None)
    return replace(fields, values={k: v for k, v in values.items() if (k, v) != ("lookup", False)})


def _column(fields: Fields) -> model.Column:
    fields.allow()
    fields.require("table", 'table = "public.player"')
    fields.require("column", 'column = "pii"')
    reader = fields.values.get("reader", True)
    column = model.Column(
        table=fields.text("table").strip(),
        column=fields.text("column"),
        secrets=(),
        legacy=LegacyForm(NO_FORM, storage=""),
        key=fields.text("key").strip() or None,
        roles=fields.texts("roles") if "roles" in fields else None,
        cipher=fields.choice("cipher", CIPHERS, "") or None,
        new_column=fields.text("new_column") or None,
        reader=reader if isinstance(reader, bool) else fields.text("reader"),
        lookup=fields.choice("lookup", model.LOOKUPS, "") or None,
        unique=_unique(fields),
        type=fields.text("type").strip() or None,
        schemas=fields.text("schemas").strip() or None,
    )
    if column.schemas:
        if not re.fullmatch(r'"([^"]|"")+"|[^."\s]+', column.table):
            raise fields.wrong(
                "table", "a table's name with no schema, since `schemas` gives those"
            )
        shared = ".".join((column.schemas, column.table, column.column))
        column = replace(column, key=column.key or shared)
    if column.type and "legacy" in fields:
        raise fields.wrong("type", "left out: a column with `legacy` keeps the type that it has")
    return column if column.type else _with_legacy(column, fields.table("legacy"))


def _with_legacy(column: model.Column, legacy: Fields) -> model.Column:
    """The secret may be left out once it is stored or forgotten."""
    legacy.allow()
    is_plain = legacy.choice("form", FORMS, "pgp_sym") == "plain"
    if is_plain and (extra := next((name for name in legacy.values if name != "form"), None)):
        raise legacy.wrong(extra, 'left out: with legacy.form = "plain", nothing is encrypted yet')
    form = _form(legacy)
    listed = legacy.values.get("secret", [])
    secrets = listed if isinstance(listed, list) else [listed]
    if not secrets and "secret" in legacy:
        raise legacy.wrong("secret", f"{_SOURCE_EXAMPLE}, or a list of those")
    if form.secret_by and form.is_public:
        raise legacy.wrong("secret_by", "left out: for a pgp_pub form, it is not supported")
    if form.secret_by and len(secrets) > 1:
        raise legacy.wrong(
            "secret", "one source: with secret_by, it gives a JSON object of secrets"
        )
    if form.is_raw and len(secrets) > 1:
        raise legacy.wrong("secret", "one secret: a raw form can't tell a wrong key from the right")
    if "password" in legacy and not form.is_public:
        raise legacy.wrong("password", "left out: only a pgp_pub form's private key has one")
    if "plaintext" in legacy and not form.is_raw:
        raise legacy.wrong("plaintext", "left out: only a raw form needs it")
    password = legacy.values.get("password")
    return replace(
        column,
        secrets=tuple(_source(legacy, "secret", each, "encoding") for each in secrets),
        legacy=form,
        password=None if password is None else _source(legacy, "password", password),
        plaintext=legacy.choice("plaintext", PLAINTEXTS, ""),
    )


def _unique(fields: Fields) -> tuple[str, ...] | None:
    value = fields.values.get("unique", False)
    if value is False:
        return None
    if value is not True and not (isinstance(value, list) and value):
        raise fields.wrong("unique", 'true, or the other columns of the key, as in ["tenant_id"]')
    if "lookup" not in fields:
        raise fields.error(
            "unique", "`unique` needs a lookup.", 'Add lookup = "exact" or lookup = "caseless".'
        )
    return () if value is True else fields.texts("unique")


def _form(legacy: Fields) -> LegacyForm:
    form = legacy.choice("form", FORMS, "pgp_sym")
    if form == "raw_iv":
        legacy.require("iv", 'legacy.iv = "<hex digits>", or "prefix" if each value has its own')
    elif "iv" in legacy:
        raise legacy.wrong("iv", 'left out, unless legacy.form = "raw_iv"')
    iv = "" if legacy.values.get("iv") == "" else legacy.text("iv")
    try:
        is_prefix = iv.strip().lower() == IV_PREFIX
        iv = IV_PREFIX if is_prefix else bytes.fromhex(re.sub(r"^\s*(\\x|0x)", "", iv)).hex()
    except ValueError:
        raise legacy.wrong("iv", 'pairs of hex digits, or "prefix"') from None
    if not legacy.text("prefix").isascii():
        raise legacy.wrong("prefix", "ASCII")
    options = "" if legacy.values.get("options") == "" else legacy.text("options").strip()
    return LegacyForm(
        form=form,
        storage=_storage(legacy),
        options=options or ("aes" if form.startswith("raw") else ""),
        iv=iv,
        unencrypted=legacy.choice("unencrypted", UNENCRYPTED, "reject"),
        prefix=legacy.text("prefix"),
        secret_by=legacy.text("secret_by").strip(),
    )


def _storage(legacy: Fields) -> str:
    name = re.sub(r"\s", "", legacy.text("storage")).lower()
    if "+" not in name:
        return legacy.choice("storage", storage.STORAGES, "")
    if not storage.is_valid(name):
        layers = f"up to {storage.MOST_LAYERS} of {', '.join(storage.ENCODINGS)}"
        raise legacy.wrong("storage", f'{layers}, the innermost first, as in "armor+base64"')
    return name


def _backfill(fields: Fields) -> model.Backfill:
    fields.allow()
    default = model.Backfill()
    return model.Backfill(
        workers=fields.whole("workers", min(default.workers, 256), 1, 256),
        batch_rows=fields.whole("batch_rows", default.batch_rows, 1, 1_000_000),
        max_rows_per_second=fields.positive("max_rows_per_second"),
        max_replica_lag=fields.duration("max_replica_lag", default.max_replica_lag),
        max_wal_per_second=fields.size("max_wal_per_second") or None,
        max_archive_lag=fields.size("max_archive_lag"),
        bypass=fields.choice("bypass", ("owner",), "") or None,
    )


def _cutover(fields: Fields) -> model.Cutover:
    fields.allow()
    default = model.Cutover()
    lock_timeout = fields.duration("lock_timeout", default.lock_timeout)
    if not 0.001 <= lock_timeout <= 600:
        raise fields.wrong("lock_timeout", "from 1ms to 10m: the application may wait this long")
    replicas = fields.texts("replicas")
    if any(re.search(r"password\s*=|://[^/@]*:[^/@]+@", dsn) for dsn in replicas):
        raise fields.wrong("replicas", "free of passwords: use ~/.pgpass or a service file")
    return model.Cutover(
        soak=fields.duration("soak", default.soak),
        quiet=fields.duration("quiet", default.quiet),
        lock_timeout=lock_timeout,
        lock_wait=fields.duration("lock_wait", default.lock_wait),
        replicas=replicas,
        dual_write=fields.choice("dual_write", ("trigger", "application"), default.dual_write),
    )
