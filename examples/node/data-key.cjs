// Reads and writes pg_aegis values. Needs the package libsodium-wrappers.

const { createHash, createHmac, randomBytes } = require("node:crypto");
const sodium = require("libsodium-wrappers");

const CIPHERS = {
  1: { name: "crypto_aead_aegis128l", nonceSize: 16 },
  3: { name: "crypto_aead_aegis256", nonceSize: 32 },
};
const WITH_LOOKUP = 0x10; // Added to a format whose values have a lookup tag after the key id.
const FOLDABLE = /[A-Z]|[\xc0-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf7][\x80-\xbf]{3}/g;

/**
 * `rows` is what keys.sql returned, and `rootKeys` are Buffers of 32 bytes.
 * `caseFolding` is the text of case-folding.json. Only a caseless lookup needs it.
 */
async function loadDataKey(rows, rootKeys, caseFolding) {
  const normalisers = normalisersWith(JSON.parse(caseFolding || "{}"));
  await sodium.ready;
  const roots = new Map(rootKeys.map((root) => [fingerprint(root), root]));
  const keys = new Map(); // Each version's key and then any lookup key, by the five bytes that start its values.
  let newest;
  for (const row of JSON.parse(rows)) {
    const root = roots.get(row.root_fingerprint);
    if (!root) throw new Error(`The root key ${row.root_fingerprint} is missing.`);
    const [id, format] = [uint32(row.id), Buffer.of(row.format)];
    const fields = [id, row.name, uint32(row.version), format, ...row.roles];
    const identity = join(...fields.flatMap((field) => [uint32(Buffer.byteLength(field)), field]));
    keys.set(join(format, id).toString("hex"), open(Buffer.from(row.wrapped, "hex"), root, identity));
    if (!row.announced) newest = join(format, id);
  }
  if (!newest) throw new Error("No active data key has this name.");

  function tag(header, plaintext) {
    const lookupKey = keys.get(header.toString("hex")).subarray(cipher(header).nonceSize);
    const normalise = normalisers.get(lookupKey.toString("latin1", 32));
    if (!lookupKey.length) throw new Error("This key has no lookup.");
    if (!normalise) throw new Error("This key's lookup needs a newer version of this file.");
    const normalised = normalise(join(plaintext).toString("latin1"));
    return createHmac("sha256", lookupKey.subarray(0, 32)).update(normalised, "latin1").digest().subarray(0, 16);
  }

  // `plaintext` and `aad` are strings or Buffers. Results are Buffers.
  return {
    encrypt(plaintext, aad = "") {
      const { name, nonceSize } = cipher(newest);
      const [nonce, key] = [randomBytes(nonceSize), keys.get(newest.toString("hex")).subarray(0, nonceSize)];
      const header = newest[0] & WITH_LOOKUP ? join(newest, tag(newest, plaintext)) : newest;
      const body = sodium[`${name}_encrypt`](join(plaintext), join(header, aad), null, nonce, key);
      return join(header, nonce, body);
    },
    /** The tag that `encrypt` gives this plaintext. */
    lookup(plaintext) {
      return tag(newest, plaintext);
    },
    /** Every tag that a stored value of this plaintext may have. Search with these. */
    lookups(plaintext) {
      const tags = [...keys.keys()].map((header) => tag(Buffer.from(header, "hex"), plaintext));
      return tags.filter((each, at) => tags.findIndex((other) => other.equals(each)) === at);
    },
    decrypt(sealed, aad = "") {
      const key = keys.get(sealed.toString("hex", 0, 5));
      if (!key) throw new Error("No loaded version of this key sealed the value.");
      return open(sealed, key, aad);
    },
  };
}

/** They work on UTF-8's bytes, one to a character, so that bytes that are not UTF-8 stay as they are. */
function normalisersWith({ runs, added_runs: addedRuns }) {
  const [fold, foldAdded] = [folder(runs), folder(addedRuns)];
  return new Map([
    ["exact", (bytes) => bytes],
    ["number", (bytes) => bytes.replace(/^(-?\d+)(?:\.0+|(\.\d*[1-9])0+)$/, "$1$2").replace(/^-0$/, "0")],
    ["caseless", fold],
    ["caseless-2", (bytes) => foldAdded(fold(bytes)).replace(/i(?:\xcc\x87)+/g, "i")],
  ]);
}

function folder(runs) {
  const bytesOf = (code) => join(String.fromCodePoint(code)).toString("latin1");
  const folded = new Map();
  for (const [first, last, step, offset] of runs ?? []) {
    for (let code = first; code <= last; code += step) folded.set(bytesOf(code), bytesOf(code + offset));
  }
  return (bytes) => {
    if (!runs) throw new Error("A caseless lookup needs the current case-folding.json.");
    return bytes.replace(FOLDABLE, (character) => folded.get(character) ?? character);
  };
}

function open(sealed, key, aad) {
  const { name, nonceSize } = cipher(sealed);
  const at = sealed[0] & WITH_LOOKUP ? 21 : 5;
  const [header, nonce] = [sealed.subarray(0, at), sealed.subarray(at, at + nonceSize)];
  const [body, secret] = [sealed.subarray(at + nonceSize), key.subarray(0, nonceSize)];
  try {
    return Buffer.from(sodium[`${name}_decrypt`](null, body, join(header, aad), nonce, secret));
  } catch (cause) {
    throw new Error("The value was changed, or has other associated data.", { cause });
  }
}

function cipher(header) {
  const found = CIPHERS[header[0] & ~WITH_LOOKUP];
  if (!found) throw new Error("libsodium takes only aegis-128l and aegis-256.");
  return found;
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
