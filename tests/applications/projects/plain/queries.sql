SELECT pgp_sym_decrypt(p.pii, $2) FROM player p WHERE p.id = $1;
UPDATE player SET pii = pgp_sym_encrypt($2, $3) WHERE id = $1;
