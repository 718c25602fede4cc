/* The OpenPGP opener for Python. */
#include "module.h"

#include "../core/paths.h"
#include "../core/pgp.h"
#include "../core/wipe.h"

/* The views keep the messages alive while the GIL is released. */
typedef struct
{
	Py_buffer	passphrase;
	PyObject   *own;			/* a tuple with each message's passphrase, or NULL */
	Py_buffer  *views;
	am_pgp_item *items;
	size_t		count;
	uint8_t    *output;			/* every item's `out` */
} batch;

static void
release_batch(batch *b)
{
	for (size_t i = 0; i < b->count; i++)
	{
		am_wipe(b->items[i].out, b->items[i].out_len);
		PyBuffer_Release(&b->views[i]);
	}
	PyBuffer_Release(&b->passphrase);
	Py_XDECREF(b->own);
	PyMem_Free(b->views);
	PyMem_Free(b->items);
	PyMem_Free(b->output);
}

static bool
view_messages(batch *b, PyObject *messages)
{
	const size_t count = (size_t) PyTuple_Size(messages);
	size_t		total = 0;

	b->views = PyMem_Calloc(count, sizeof(*b->views));
	b->items = PyMem_Calloc(count, sizeof(*b->items));
	if (b->views == NULL || b->items == NULL)
		return PyErr_NoMemory() != NULL;
	for (size_t i = 0; i < count; i++)
	{
		if (PyObject_GetBuffer(PyTuple_GetItem(messages, (Py_ssize_t) i), &b->views[i], PyBUF_SIMPLE) < 0)
			return false;
		b->count++;
		b->items[i].message = bytes_of(&b->views[i]);
		if (__builtin_add_overflow(total, b->items[i].message.len, &total))
			return PyErr_NoMemory() != NULL;
	}

	b->output = PyMem_Malloc(total);
	if (b->output == NULL)
		return PyErr_NoMemory() != NULL;
	for (size_t i = 0, at = 0; i < count; at += b->items[i++].message.len)
		b->items[i].out = b->output + at;
	return true;
}

static bool
view_own_passphrases(batch *b, PyObject *passphrases)
{
	if ((b->own = PySequence_Tuple(passphrases)) == NULL)
		return false;
	if ((size_t) PyTuple_Size(b->own) != b->count)
	{
		PyErr_SetString(PyExc_ValueError, "each message needs one passphrase");
		return false;
	}
	for (size_t i = 0; i < b->count; i++)
	{
		char	   *data;
		Py_ssize_t	len;

		if (PyBytes_AsStringAndSize(PyTuple_GetItem(b->own, (Py_ssize_t) i), &data, &len) < 0)
			return false;
		b->items[i].passphrase = (am_bytes) {(const uint8_t *) data, (size_t) len};
	}
	return true;
}

/* On failure, an exception is set and there is nothing to release. */
static bool
parse_batch(batch *b, PyObject *args, const char *format)
{
	PyObject   *sequence;
	PyObject   *own = NULL;
	PyObject   *messages;
	bool		viewed;

	*b = (batch) {0};
	if (!PyArg_ParseTuple(args, format, &sequence, &b->passphrase, &own))
		return false;
	messages = PySequence_Tuple(sequence);
	viewed = messages != NULL && view_messages(b, messages) && (own == NULL || view_own_passphrases(b, own));
	Py_XDECREF(messages);
	if (!viewed)
		release_batch(b);
	return viewed;
}

static PyObject *
kinds_and_data(const batch *b)
{
	PyObject   *kinds = PyBytes_FromStringAndSize(NULL, (Py_ssize_t) b->count);
	PyObject   *values = kinds != NULL ? PyList_New((Py_ssize_t) b->count) : NULL;
	PyObject   *result;

	for (size_t i = 0; i < b->count && values != NULL; i++)
	{
		const am_pgp_item *item = &b->items[i];
		PyObject   *value = PyBytes_FromStringAndSize((const char *) item->out, (Py_ssize_t) item->out_len);

		PyBytes_AsString(kinds)[i] = (char) item->kind;
		if (value == NULL || PyList_SetItem(values, (Py_ssize_t) i, value) < 0)
			Py_CLEAR(values);
	}
	result = values != NULL ? PyTuple_Pack(2, kinds, values) : NULL;
	Py_XDECREF(kinds);
	Py_XDECREF(values);
	return result;
}

PyObject *
am_py_pgp_open(PyObject *Py_UNUSED(module), PyObject *args)
{
	batch		b;
	PyObject   *result;

	if (!parse_batch(&b, args, "Oy*|O:pgp_open"))
		return NULL;
	Py_BEGIN_ALLOW_THREADS
	am_pgp_open(b.items, b.count, bytes_of(&b.passphrase));
	Py_END_ALLOW_THREADS
	result = kinds_and_data(&b);
	release_batch(&b);
	return result;
}

PyObject *
am_py_time_s2k(PyObject *Py_UNUSED(module), PyObject *args)
{
	batch		b;
	double		seconds;

	if (!parse_batch(&b, args, "Oy*:time_s2k"))
		return NULL;
	Py_BEGIN_ALLOW_THREADS
	(void) am_path_current(AM_S2K); /* so that choosing the path is not timed */
	seconds = seconds_now();
	am_pgp_derive_only(b.items, b.count, bytes_of(&b.passphrase));
	seconds = seconds_now() - seconds;
	Py_END_ALLOW_THREADS
	release_batch(&b);
	return PyFloat_FromDouble(seconds);
}

PyObject *
am_py_pgp_literal(PyObject *Py_UNUSED(module), PyObject *args)
{
	Py_buffer	packet;
	uint8_t    *copy;
	PyObject   *result;

	if (!PyArg_ParseTuple(args, "y*:pgp_literal", &packet))
		return NULL;
	copy = PyMem_Malloc((size_t) packet.len);
	if (copy == NULL)
		result = PyErr_NoMemory();
	else
	{
		size_t		data_len;
		am_pgp_kind kind;

		memcpy(copy, packet.buf, (size_t) packet.len);
		kind = am_pgp_literal(copy, (size_t) packet.len, &data_len);
		result = Py_BuildValue("iy#", (int) kind, copy, (Py_ssize_t) data_len);
		am_wipe(copy, (size_t) packet.len);
		PyMem_Free(copy);
	}
	PyBuffer_Release(&packet);
	return result;
}
