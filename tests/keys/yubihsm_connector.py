"""A stand-in for yubihsm-connector and its device, on loopback, for Yubico's real library.

It speaks the device's side of the secure channel, and the few commands that we send. It was
written from the library's side of the protocol, and never compared with a device.
"""

import os
import struct
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESCCM
from cryptography.hazmat.primitives.cmac import CMAC
from yubihsm.defs import ALGORITHM, CAPABILITY, COMMAND, ERROR, OBJECT, ORIGIN
from yubihsm.objects import ObjectInfo
from yubihsm.utils import password_to_key

PASSWORD = "a device password"
DOMAINS = 0b100


class Refusal(Exception):
    pass


def _cmac(key, data):
    mac = CMAC(algorithms.AES(key))
    mac.update(data)
    return mac.finalize()


def _frame(command, body):
    return struct.pack("!BH", command, len(body)) + body


def _answer(message, handler):
    command, length = struct.unpack_from("!BH", message)
    try:
        return _frame(command | 0x80, handler(COMMAND(command), message[3 : 3 + length]))
    except Refusal as refusal:
        return _frame(COMMAND.ERROR, bytes(refusal.args))


class Device:
    def __init__(self):
        self.wrap_keys = {}  # by id: the key, its domains, capabilities and algorithm
        self.may_generate = True
        self.open_sessions = 0

    def receive(self, message):
        if message[0] == COMMAND.SESSION_MESSAGE:
            return self._in_session(message)
        return _answer(message, lambda command, body: self._in_the_clear(command, body, message))

    def _in_the_clear(self, command, body, message):
        if command == COMMAND.DEVICE_INFO:
            return struct.pack("!BBBIBB", 2, 3, 1, 1234, 62, 0)
        if command == COMMAND.CREATE_SESSION:
            if body[:2] != b"\0\1":
                raise Refusal(ERROR.OBJECT_NOT_FOUND)
            challenge, (enc, mac) = os.urandom(8), password_to_key(PASSWORD)
            self._context = body[2:] + challenge
            self._enc, self._mac = self._derive(enc, 4), self._derive(mac, 6)
            self._reply_mac, self._chain, self._counter = self._derive(mac, 7), bytes(16), 0
            return b"\0" + challenge + self._derive(self._mac, 0, 8)
        assert command == COMMAND.AUTHENTICATE_SESSION
        assert body[1:9] == self._derive(self._mac, 1, 8)
        self._check_mac(message)
        self.open_sessions += 1
        return b""

    def _derive(self, key, purpose, size=16):
        label = bytes(11) + struct.pack("!BBHB", purpose, 0, size * 8, 1)
        return _cmac(key, label + self._context)[:size]

    def _check_mac(self, message):
        self._chain = _cmac(self._mac, self._chain + message[:-8])
        assert self._chain[:8] == message[-8:]

    def _in_session(self, message):
        self._check_mac(message)
        self._counter += 1
        aes = algorithms.AES(self._enc)
        iv = Cipher(aes, modes.ECB()).encryptor().update(self._counter.to_bytes(16, "big"))
        cipher = Cipher(aes, modes.CBC(iv))
        reply = _answer(cipher.decryptor().update(message[4:-8]), self._command) + b"\x80"
        sealed = cipher.encryptor().update(reply + bytes(-len(reply) % 16))
        framed = _frame(COMMAND.SESSION_MESSAGE | 0x80, b"\0" + sealed + bytes(8))[:-8]
        return framed + _cmac(self._reply_mac, self._chain + framed)[:8]

    def _command(self, command, body):
        if command == COMMAND.CLOSE_SESSION:
            self.open_sessions -= 1
            return b""
        if command == COMMAND.LIST_OBJECTS:
            _, id, _, kind = struct.unpack("!BHBB", body)
            return struct.pack("!HBB", id, kind, 0) if id in self.wrap_keys else b""
        if command == COMMAND.GET_OBJECT_INFO:
            kind = (OBJECT.AUTHENTICATION_KEY, ALGORITHM.AES128_YUBICO_AUTHENTICATION)
            return struct.pack(
                ObjectInfo.FORMAT, 0, 1, 40, DOMAINS, *kind, 0, ORIGIN.IMPORTED, b"", 0
            )
        if command == COMMAND.GENERATE_WRAP_KEY:
            if not self.may_generate:
                raise Refusal(ERROR.INSUFFICIENT_PERMISSIONS)
            id, _, *attributes, _ = struct.unpack("!H40sHQBQ", body)
            self.wrap_keys[id] = (AESCCM(os.urandom(32)), *attributes)
            return body[:2]
        key, _, capabilities, _ = self.wrap_keys[int.from_bytes(body[:2], "big")]
        if not capabilities & CAPABILITY[command.name]:
            raise Refusal(ERROR.INSUFFICIENT_PERMISSIONS)
        if command == COMMAND.WRAP_DATA:
            nonce = os.urandom(13)
            return nonce + key.encrypt(nonce, body[2:], None)
        try:
            return key.decrypt(body[2:15], body[15:], None)
        except InvalidTag:
            raise Refusal(ERROR.INVALID_DATA) from None


@contextmanager
def connector(device):
    """Yields its URL. With no device, it answers as a connector does that has lost its own."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert self.path == "/connector/api"
            message = self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200 if device else 500)
            self.end_headers()
            self.wfile.write(device.receive(message) if device else b"")

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()
