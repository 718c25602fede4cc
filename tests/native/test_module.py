import platform
import re
from pathlib import Path

import pytest

from aegis_migrate.ciphers import _native

CPU_INFO = Path("/proc/cpuinfo")
X86_FLAGS = {
    "aes": {
        "aes-ni-avx512": {"aes", "avx512f", "avx512vl"},
        "aes-ni-avx2": {"aes", "avx2"},
        "aes-ni": {"aes"},
        "bitsliced": set(),
    },
    "s2k": {"sha-ni": {"sha_ni"}, "avx512": {"avx512vl"}, "avx2": {"avx2"}, "portable": set()},
}


@pytest.mark.skipif(platform.machine() != "x86_64" or not CPU_INFO.exists(), reason="x86 Linux")
@pytest.mark.parametrize("primitive", X86_FLAGS)
def test_paths_match_the_flags_that_linux_reports(primitive):
    flags = set(re.search(r"^flags.*", CPU_INFO.read_text(), re.MULTILINE)[0].split())
    expected = [name for name, needs in X86_FLAGS[primitive].items() if needs <= flags]
    assert _native.paths(primitive) == expected


@pytest.mark.parametrize("primitive", ["aes", "s2k"])
def test_a_path_is_forced_and_released(primitive):
    automatic = _native.current_path(primitive)
    assert automatic in _native.paths(primitive)
    try:
        for name in _native.paths(primitive):
            _native.force_path(primitive, name)
            assert _native.current_path(primitive) == name
    finally:
        _native.force_path(primitive, None)
    assert _native.current_path(primitive) == automatic


def test_unknown_names_are_refused_with_the_choices():
    with pytest.raises(ValueError, match=r"no path 'tables'; choose from .*'bitsliced'"):
        _native.force_path("aes", "tables")
    with pytest.raises(ValueError, match="'aes' or 's2k'"):
        _native.paths("md5")


@pytest.mark.parametrize("function", [_native.pgp_open, _native.time_s2k])
@pytest.mark.parametrize("messages", [None, [b"fine", None], ["text"]])
def test_messages_must_be_bytes(function, messages):
    with pytest.raises(TypeError):
        function(messages, b"key")


def test_messages_are_let_go_after_success_and_failure():
    message = bytearray(b"not a message")
    assert _native.pgp_open([message], b"key") == (b"\0", [b""])
    with pytest.raises(TypeError):
        _native.pgp_open([message, None], b"key")
    message.clear()  # raises BufferError while a view is held


def test_timers_give_seconds():
    message = b"\xc3\x0d\x04\x07\x03\x02saltsalt\x60\xd2\x00"
    assert _native.time_s2k([message] * 8, b"key") > 0
    assert _native.time_aegis(16, 1024, 100) > 0
    with pytest.raises(ValueError, match="negative"):
        _native.time_aegis(16, -1, 1)
