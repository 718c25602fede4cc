// Reads and writes pg_aegis values. Needs the package libsodium-wrappers.

const { createHash, randomBytes } = require("node:crypto");
const sodium = require("libsodium-wrappers");

const CIPHERS = {
  1: { name: "crypto_aead_aegis128l", nonceSize: 16 },
  3: { name: "crypto_aead_aegis256", nonceSize: 32 },
};

/** `rows` is what keys.sql returned, and `rootKeys` are Buffers of 32 bytes. */
async function loadDataKey(rows, rootKeys) {
  await sodium.ready;
  const roots = new Map(rootKeys.map((root) => [fingerprint(root), root]));
  const keys = new Map(); // Each version's key, by the five bytes that start its values.
  let newest;
  for (const row of JSON.parse(rows)) {
    const root = roots.get(row.root_fingerprint);
    if (!root) throw new Error(`The root key ${row.root_fingerprint} is missing.`);
    const [id, format] = [uint32(row.id), Buffer.of(row.format)];
    const fields = [id, row.name, uint32(row.version), format, ...row.roles];
    const identity = join(...fields.flatMap((field) => [uint32(Buffer.byteLength(field)), field]));
    newest = join(format, id);
    keys.set(newest.toString("hex"), open(Buffer.from(row.wrapped, "hex"), root, identity));
  }
  if (!newest) throw new Error("No active data key has this name.");

  // `plaintext` and `aad` are strings or Buffers. Both methods return a Buffer.
  return {
    encrypt(plaintext, aad = "") {
      const { name, nonceSize } = cipher(newest);
      const [nonce, key] = [randomBytes(nonceSize), keys.get(newest.toString("hex"))];
      const body = sodium[`${name}_encrypt`](join(plaintext), join(newest, aad), null, nonce, key);
      return join(newest, nonce, body);
    },
    decrypt(sealed, aad = "") {
      const key = keys.get(sealed.toString("hex", 0, 5));
      if (!key) throw new Error("No loaded version of this key sealed the value.");
      return open(sealed, key, aad);
    },
  };
}

function open(sealed, key, aad) {
  const { name, nonceSize } = cipher(sealed);
  const [header, nonce] = [sealed.subarray(0, 5), sealed.subarray(5, 5 + nonceSize)];
  const body = sealed.subarray(5 + nonceSize);
  try {
    return Buffer.from(sodium[`${name}_decrypt`](null, body, join(header, aad), nonce, key));
  } catch (cause) {
    throw new Error("The value was changed, or has other associated data.", { cause });
  }
}

function cipher(header) {
  if (!CIPHERS[header[0]]) throw new Error("libsodium takes only aegis-128l and aegis-256.");
  return CIPHERS[header[0]];
}

function fingerprint(root) {
  return createHash("sha256").update("aegis-migrate root key").update(root).digest("hex").slice(0, 16);
}

function uint32(number) {
  const bytes = Buffer.alloc(4);
  bytes.writeUInt32BE(number);
  return bytes;
}

function join(...parts) {
  return Buffer.concat(parts.map((part) => Buffer.from(part)));
}

module.exports = { loadDataKey };
