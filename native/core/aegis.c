#include "aegis.h"

#include "aes.h"
#include "util.h"
#include "wipe.h"

void
am_aegis_encrypt(const am_aegis_params *params, uint8_t *out, const uint8_t *plain, size_t len)
{
	am_aes_current()->aegis_encrypt(params, out, plain, len, out + len);
}

bool
am_aegis_decrypt(const am_aegis_params *params, uint8_t *out, const uint8_t *sealed, size_t len)
{
	uint8_t		expected[32];
	bool		authentic;

	am_aes_current()->aegis_decrypt(params, out, sealed, len, expected);
	authentic = am_equal(expected, sealed + len, params->tag_len);
	am_wipe(expected, sizeof(expected));
	if (!authentic)
		am_wipe(out, len);
	return authentic;
}
