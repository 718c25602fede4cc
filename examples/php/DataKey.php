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

    // Added to a format whose values have a lookup tag after the key id.
    private const WITH_LOOKUP = 0x10;

    /** @var array<string, string> Each version's key and then any lookup key, by the five bytes that start its values. */
    private array $keys = [];
    private string $newest = '';
    /** @var array<string, array<string, string>> For each table, the characters that fold and what they fold to. */
    private array $foldings = [];

    /**
     * @param string $rows What keys.sql returned.
     * @param string[] $rootKeys 32 bytes each.
     * @param ?string $caseFolding The text of case-folding.json. Only a caseless lookup needs it.
     */
    public function __construct(string $rows, #[SensitiveParameter] array $rootKeys, ?string $caseFolding = null)
    {
        $tables = json_decode($caseFolding ?? '{}', flags: JSON_THROW_ON_ERROR);
        foreach (['runs', 'added_runs'] as $table) {
            foreach ($tables->$table ?? [] as [$first, $last, $step, $offset]) {
                for ($code = $first; $code <= $last; $code += $step) {
                    $this->foldings[$table][self::utf8($code)] = self::utf8($code + $offset);
                }
            }
        }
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
            if (empty($row->announced)) {
                $this->newest = $format . $id;
            }
        }
        if ($this->newest === '') {
            throw new RuntimeException('No active data key has this name.');
        }
    }

    public function encrypt(#[SensitiveParameter] string $plaintext, string $aad = ''): string
    {
        $header = $this->newest;
        [$size, $encrypt] = self::cipher($header);
        $key = substr($this->keys[$header], 0, $size);
        if (ord($header[0]) & self::WITH_LOOKUP) {
            $header .= $this->lookup($plaintext);
        }
        $nonce = random_bytes($size);
        return $header . $nonce . $encrypt($plaintext, $header . $aad, $nonce, $key);
    }

    public function decrypt(string $sealed, string $aad = ''): string
    {
        $key = $this->keys[substr($sealed, 0, 5)]
            ?? throw new RuntimeException('No loaded version of this key sealed the value.');
        return self::open($sealed, $key, $aad);
    }

    /** The tag that encrypt() gives this plaintext. */
    public function lookup(#[SensitiveParameter] string $plaintext): string
    {
        return $this->tag($this->newest, $plaintext);
    }

    /** @return string[] Every tag that a stored value of this plaintext may have. Search with these. */
    public function lookups(#[SensitiveParameter] string $plaintext): array
    {
        $tags = array_map(fn ($header) => $this->tag($header, $plaintext), array_keys($this->keys));
        return array_values(array_unique($tags));
    }

    /** Keeps the keys out of var_dump() and print_r(). */
    public function __debugInfo(): array
    {
        return [];
    }

    private function tag(string $header, #[SensitiveParameter] string $plaintext): string
    {
        $lookupKey = substr($this->keys[$header], self::cipher($header)[0]);
        $normalised = match (substr($lookupKey, 32)) {
            'exact' => $plaintext,
            'number' => self::trimNumber($plaintext),
            'caseless' => $this->fold($plaintext, 'runs'),
            'caseless-2' => self::dropDots($this->fold($this->fold($plaintext, 'runs'), 'added_runs')),
            '' => throw new RuntimeException('This key has no lookup.'),
            default => throw new RuntimeException("This key's lookup needs a newer version of this file."),
        };
        return substr(hash_hmac('sha256', $normalised, substr($lookupKey, 0, 32), true), 0, 16);
    }

    private function fold(#[SensitiveParameter] string $text, string $table): string
    {
        return strtr($text, $this->foldings[$table]
            ?? throw new RuntimeException('A caseless lookup needs the current case-folding.json.'));
    }

    private static function dropDots(#[SensitiveParameter] string $text): string
    {
        return preg_replace('/i(?:\xcc\x87)++/', 'i', $text);
    }

    private static function trimNumber(#[SensitiveParameter] string $text): string
    {
        if (preg_match('/^-?[0-9]+\.[0-9]+\z/', $text)) {
            $text = rtrim(rtrim($text, '0'), '.');
        }
        return $text === '-0' ? '0' : $text;
    }

    private static function utf8(int $code): string
    {
        return html_entity_decode("&#$code;", ENT_XML1, 'UTF-8');
    }

    private static function open(string $sealed, #[SensitiveParameter] string $key, string $aad): string
    {
        [$size, , $decrypt] = self::cipher($sealed);
        $at = ord($sealed[0]) & self::WITH_LOOKUP ? 21 : 5;
        [$header, $nonce] = [substr($sealed, 0, $at), substr($sealed, $at, $size)];
        $body = substr($sealed, $at + $size);
        $plaintext = $body === '' ? false : $decrypt($body, $header . $aad, $nonce, substr($key, 0, $size));
        if ($plaintext === false) {
            throw new RuntimeException('The value was changed, or has other associated data.');
        }
        return $plaintext;
    }

    private static function cipher(string $header): array
    {
        return self::CIPHERS[ord($header[0]) & ~self::WITH_LOOKUP]
            ?? throw new RuntimeException('libsodium takes only aegis-128l and aegis-256.');
    }
}
