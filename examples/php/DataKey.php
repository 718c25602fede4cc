<?php
// Reads and writes pg_aegis values. Needs PHP 8.4, built with libsodium 1.0.19 or later.

declare(strict_types=1);

final class DataKey
{
    // By format: the nonce's length, and the cipher's two functions.
    private const CIPHERS = [
        1 => [16, 'sodium_crypto_aead_aegis128l_encrypt', 'sodium_crypto_aead_aegis128l_decrypt'],
        3 => [32, 'sodium_crypto_aead_aegis256_encrypt', 'sodium_crypto_aead_aegis256_decrypt'],
    ];

    /** @var array<string, string> Each version's key, by the five bytes that start its values. */
    private array $keys = [];

    /**
     * @param string $rows What keys.sql returned.
     * @param string[] $rootKeys 32 bytes each.
     */
    public function __construct(string $rows, #[SensitiveParameter] array $rootKeys)
    {
        $roots = [];
        foreach ($rootKeys as $root) {
            $roots[substr(hash('sha256', 'aegis-migrate root key' . $root), 0, 16)] = $root;
        }
        foreach (json_decode($rows, flags: JSON_THROW_ON_ERROR) as $row) {
            $root = $roots[$row->root_fingerprint]
                ?? throw new RuntimeException("The root key $row->root_fingerprint is missing.");
            [$id, $format] = [pack('N', $row->id), chr($row->format)];
            $identity = '';
            foreach ([$id, $row->name, pack('N', $row->version), $format, ...$row->roles] as $field) {
                $identity .= pack('N', strlen($field)) . $field;
            }
            $this->keys[$format . $id] = self::open(hex2bin($row->wrapped), $root, $identity);
        }
        if (!$this->keys) {
            throw new RuntimeException('No active data key has this name.');
        }
    }

    public function encrypt(#[SensitiveParameter] string $plaintext, string $aad = ''): string
    {
        $header = array_key_last($this->keys);
        [$size, $encrypt] = self::cipher($header);
        $nonce = random_bytes($size);
        return $header . $nonce . $encrypt($plaintext, $header . $aad, $nonce, $this->keys[$header]);
    }

    public function decrypt(string $sealed, string $aad = ''): string
    {
        $key = $this->keys[substr($sealed, 0, 5)]
            ?? throw new RuntimeException('No loaded version of this key sealed the value.');
        return self::open($sealed, $key, $aad);
    }

    /** Keeps the keys out of var_dump() and print_r(). */
    public function __debugInfo(): array
    {
        return [];
    }

    private static function open(string $sealed, #[SensitiveParameter] string $key, string $aad): string
    {
        [$size, , $decrypt] = self::cipher($sealed);
        [$header, $nonce] = [substr($sealed, 0, 5), substr($sealed, 5, $size)];
        $body = substr($sealed, 5 + $size);
        $plaintext = $body === '' ? false : $decrypt($body, $header . $aad, $nonce, $key);
        if ($plaintext === false) {
            throw new RuntimeException('The value was changed, or has other associated data.');
        }
        return $plaintext;
    }

    private static function cipher(string $header): array
    {
        return self::CIPHERS[ord($header[0])]
            ?? throw new RuntimeException('libsodium takes only aegis-128l and aegis-256.');
    }
}
