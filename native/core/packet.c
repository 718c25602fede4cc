#include "packet.h"

#include "util.h"

/* pgcrypto calls a longer chunk corrupt. */
#define MAX_CHUNK (16 * 1024 * 1024)

/* The standard's minimum. pgcrypto misreads some fields that a shorter chunk would split. */
#define MIN_FIRST_PARTIAL 512

static bool
take_number(am_bytes *input, size_t width, size_t *number)
{
	if (input->len < width)
		return false;
	*number = 0;
	for (size_t i = 0; i < width; i++)
		*number = *number << 8 | input->data[i];
	input->data += width;
	input->len -= width;
	return true;
}

static bool
take_chunk(am_packet *packet, size_t len)
{
	if (len > packet->rest.len || (len > MAX_CHUNK && packet->kind != AM_CHUNK_TO_END))
		return false;
	packet->chunk = (am_bytes) {packet->rest.data, len};
	packet->rest.data += len;
	packet->rest.len -= len;
	return true;
}

static bool
take_new_format_chunk(am_packet *packet)
{
	size_t		first;
	size_t		more;

	if (!take_number(&packet->rest, 1, &first))
		return false;
	packet->kind = AM_CHUNK_LAST;
	if (first < 192)
		return take_chunk(packet, first);
	if (first < 224)
		return take_number(&packet->rest, 1, &more) && take_chunk(packet, ((first - 192) << 8) + more + 192);
	if (first == 255)
		return take_number(&packet->rest, 4, &more) && take_chunk(packet, more);
	packet->kind = AM_CHUNK_PARTIAL;
	return take_chunk(packet, (size_t) 1 << (first & 0x1f));
}

static bool
take_old_format_chunk(am_packet *packet, unsigned length_type)
{
	size_t		len;

	if (length_type == 3)
	{
		packet->kind = AM_CHUNK_TO_END;
		return take_chunk(packet, packet->rest.len);
	}
	packet->kind = AM_CHUNK_LAST;
	return take_number(&packet->rest, (size_t) 1 << length_type, &len) && take_chunk(packet, len);
}

bool
am_packet_read(am_packet *packet, am_bytes input)
{
	size_t		first;

	packet->rest = input;
	if (!take_number(&packet->rest, 1, &first) || (first & 0x80) == 0)
		return false;
	if ((first & 0x40) == 0)
	{
		packet->tag = first >> 2 & 0x0f;
		return take_old_format_chunk(packet, first & 3);
	}
	packet->tag = first & 0x3f;
	return take_new_format_chunk(packet) &&
		(packet->kind != AM_CHUNK_PARTIAL || packet->chunk.len >= MIN_FIRST_PARTIAL);
}

bool
am_packet_join(am_packet packet, uint8_t *out, size_t *len)
{
	*len = 0;
	do
	{
		memmove(out + *len, packet.chunk.data, packet.chunk.len);
		*len += packet.chunk.len;
		if (packet.kind != AM_CHUNK_PARTIAL)
			return packet.rest.len == 0;
	} while (take_new_format_chunk(&packet));
	return false;
}
