"""Follows the keys of pgcrypto's calls, so that no passphrase stays in the rewritten text."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from aegis_migrate.checks.usersql.outline import Definition
from aegis_migrate.checks.usersql.syntax import Node, Token, Unparsable, walk
from aegis_migrate.discovery.rewrite.names import Names
from aegis_migrate.discovery.rewrite.source import Source

HOLDS_ONE = "it holds a passphrase or key, which the forward file must not: take that out first"
# Functions whose first argument is key material, and whose others are not.
_DERIVING = ("decode", "dearmor", "convert_to", "digest", "sha256", "md5", "substr", "substring")
_SHORTEST_SOUGHT = 6  # a shorter passphrase counts only as a whole string


@dataclass
class Origins:
    """Where some keys come from."""

    constants: set[str] = field(default_factory=set, repr=False)
    settings: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)  # and parameters, as $1 if by number

    def trace(self, keys: Sequence[Node], source: Source, known: Sequence[Definition]) -> "Origins":
        for node in walk(list(keys)):
            if node.kind == "ParamRef":
                self.variables.add(f"${node['number']}")
            elif node["funcname"][-1:] == ["current_setting"]:
                self.settings |= {text.lower() for text in _constants(node["args"][0])} or {""}
        for key in keys:
            self.constants |= set(_constants(key))
        names = {n["fields"][-1] for n in walk(list(keys)) if _is_name(n)} - self.variables
        self.variables |= names
        for each in known:
            if each.name in names and each.value:
                with suppress(Unparsable):
                    values = [t["val"] for t in source.parse(each.value)[0]["target_list"]]
                    self.trace(values, source, known)
        return self


def _is_name(node: Node) -> bool:
    return node.kind == "ColumnRef" and isinstance(node["fields"][-1], str)


def _constants(node: Node) -> Iterator[str]:
    """The strings that are part of a key. Those that say where to find one are not."""
    if node.string:
        yield node.string
    parts = [node["arg"], node["lexpr"], node["rexpr"], node["result"], node["defresult"]]
    if node.kind != "FuncCall" or node["funcname"][-1] == "concat":
        parts += node["args"]
    elif node["funcname"][-1] in _DERIVING:
        parts += node["args"][:1]
    for part in parts:
        if isinstance(part, Node):
            yield from _constants(part)


def parts(key: Node, names: Names) -> Iterator[Node]:
    """What a key is made of: variables, columns, settings, subqueries and the user's functions."""
    function = key["funcname"][-1] if key.kind == "FuncCall" else ""
    is_fetch = function == "current_setting" or function in names.users_functions
    if is_fetch or key.kind in ("ColumnRef", "ParamRef", "SubLink"):
        yield key
        return
    inner = [key["arg"], key["lexpr"], key["rexpr"], key["result"], key["defresult"], *key["args"]]
    for each in inner:
        if isinstance(each, Node):
            yield from parts(each, names)


def keys_in(trees: list[Node], names: Names) -> list[Node]:
    keys: list[Node] = []
    for node in walk(trees):
        call = names.pgcrypto_call(node)
        if call.startswith("pgp_pub"):
            keys += node["args"][1:3] if "decrypt" in call else []
        elif call or node["funcname"][-1:] == ["hmac"]:
            keys += node["args"][1:2]
    return keys


def set_by(trees: list[Node], origins: Origins) -> Iterator[str]:
    """The constants that a definition gives to the settings and parameters that hold keys."""
    number = 0
    for node in walk(trees):
        values: Sequence[Node] = ()
        if node.kind == "FunctionParameter":
            number += node["mode"] not in ("FUNC_PARAM_OUT", "FUNC_PARAM_TABLE")
            if origins.variables & {node["name"], f"${number}"} and node["defexpr"]:
                values = [node["defexpr"]]
        elif node.kind == "VariableSetStmt" and str(node["name"]).lower() in origins.settings:
            values = node["args"]
        elif node["funcname"][-1:] == ["set_config"] and len(node["args"]) > 1:
            is_key = origins.settings & {text.lower() for text in _constants(node["args"][0])}
            values = node["args"][1:2] if is_key else ()
        yield from (text for value in values for text in _constants(value))


def remove_unused(source: Source, variables: Collection[str], known: Sequence[Definition]) -> None:
    """Removes the variables that only carried a key. Each may free another."""
    for name in variables:
        own = [each for each in known if each.name == name]
        uses = [each for each in source.tokens if each.name == name and source.is_kept(each.start)]
        is_unused = all(any(d.span[0] <= use.start < d.span[1] for d in own) for use in uses)
        if uses and is_unused and any(each.type for each in own):
            for each in own:
                source.replace(each.span, "" if each.type else "NULL;")
            remove_unused(source, variables, known)


def holding(tokens: Sequence[Token], secrets: Collection[str]) -> list[Token]:
    """The strings and comments that have one of these in them."""
    return [
        token
        for token in tokens
        if any(
            secret == token.string or (len(secret) >= _SHORTEST_SOUGHT and secret in token.string)
            for secret in filter(None, secrets)
        )
    ]
