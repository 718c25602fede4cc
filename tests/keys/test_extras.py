"""An extra that is absent is told from one that does not load."""

import sys

import pytest

HSMS = {
    "pkcs11": {"module": "token.so", "token": "t", "key": "k", "pin": {"env": "PIN"}},
    "yubihsm": {"connector": "http://127.0.0.1:1", "wrap_key": 1, "password": {"env": "PIN"}},
}


@pytest.mark.parametrize("package", HSMS)
@pytest.mark.parametrize(
    ("source", "said"),
    [
        (None, "which is not installed"),
        ("", "too old or broken: cannot import name"),
        ("import its_dependency", "too old or broken: No module named 'its_dependency'"),
        ("raise OSError('wrong ELF class')", "too old or broken: wrong ELF class"),
    ],
)
def test_the_error_says_which(project, tmp_path, monkeypatch, package, source, said):
    for name in list(sys.modules):
        if name.split(".")[0] == package or name == f"aegis_migrate.keys.providers.{package}":
            monkeypatch.delitem(sys.modules, name)
    if source is None:
        monkeypatch.setitem(sys.modules, package, None)
    else:
        (tmp_path / f"{package}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
    project.write(root={"file": "wrapped", package: HSMS[package]})
    try:
        assert said in project.run("keys", "init", expect=2).text
    finally:
        sys.modules.pop(package, None)
