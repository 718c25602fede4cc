"""The one rule that depends on the playbook's version."""


def only_warns(version: int, name: str) -> bool:
    return version < 2 and name == "erasure"
