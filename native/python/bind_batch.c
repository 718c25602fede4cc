/* Whole batches for Python. The GIL is released while the rows are worked on. */
#include "arguments.h"

#include "../core/util.h"
#include "../core/wipe.h"

/* A longer value is left: its cost in Python is nothing beside its bytes, and it needs fewer copies there. */
#define MAX_STORED_LEN (4 << 20)

/* The plaintext of one finished row in so many goes back, for another implementation to check. */
#define SAMPLE_EVERY 64

typedef struct
{
	form_argument legacy;
	PyObject   *stored;
	PyObject   *copies;			/* NULL when sealing */
	am_row	   *rows;
	size_t		count;
	uint8_t    *room;
	size_t		room_len;
} batch;

static bool
prepare(batch *b, PyObject *form)
{
	b->count = (size_t) PyTuple_Size(b->stored);
	if (!am_py_form(form, b->count, &b->legacy))
		return false;
	if ((b->rows = PyMem_Calloc(b->count, sizeof(*b->rows))) == NULL)
		return PyErr_NoMemory() != NULL;
	for (size_t i = 0; i < b->count; i++)
	{
		am_row	   *row = &b->rows[i];

		if (!am_py_item(b->stored, i, &row->stored) || (b->copies != NULL && !am_py_item(b->copies, i, &row->copy)))
			return false;
		if (row->stored.len > MAX_STORED_LEN)
			row->stored.len = 0;
		if (__builtin_add_overflow(b->room_len, AM_ROW_ROOM(row->stored.len), &b->room_len))
			return PyErr_NoMemory() != NULL;
	}
	if ((b->room = PyMem_Malloc(b->room_len)) == NULL)
		return PyErr_NoMemory() != NULL;
	for (size_t i = 0, at = 0; i < b->count; at += AM_ROW_ROOM(b->rows[i].stored.len), i++)
		b->rows[i].room = b->room + at;
	return true;
}

static void
release(batch *b)
{
	if (b->room != NULL)
		am_wipe(b->room, b->room_len);
	PyMem_Free(b->room);
	PyMem_Free(b->rows);
	am_py_release_form(&b->legacy);
}

static bool
append(PyObject *list, PyObject *item)
{
	const bool	appended = item != NULL && PyList_Append(list, item) == 0;

	Py_XDECREF(item);
	return appended;
}

/* The rows left, the sample, the digests and the sealed values. A comparison has only the first two. */
static PyObject *
outcome(const batch *b)
{
	const size_t written = b->copies == NULL ? b->count : 0;
	PyObject   *result = Py_BuildValue("[][]NN", PyList_New((Py_ssize_t) written), PyList_New((Py_ssize_t) written));
	size_t		finished = 0;

	for (size_t i = 0; i < b->count && result != NULL; i++)
	{
		const am_row *row = &b->rows[i];
		const am_bytes digest = {row->digest, sizeof(row->digest)};
		bool		ok = true;

		if (!row->done && (row->stored.data != NULL || row->copy.data != NULL))
			ok = append(PyTuple_GetItem(result, 0), PyLong_FromSize_t(i));
		else if (row->done && finished++ % SAMPLE_EVERY == 0)
			ok = append(PyTuple_GetItem(result, 1), Py_BuildValue("nN", (Py_ssize_t) i, am_py_bytes(row->plain)));
		if (ok && written > 0)
			ok = am_py_set(PyTuple_GetItem(result, 2), i, row->done ? am_py_bytes(digest) : Py_BuildValue("")) &&
				am_py_set(PyTuple_GetItem(result, 3), i, row->done ? am_py_bytes(row->sealed) : Py_BuildValue(""));
		if (!ok)
			Py_CLEAR(result);
	}
	return result;
}

/* With no nonces, it compares. */
static PyObject *
run(batch *b, const am_data_key *keys, size_t key_count, const char *nonces)
{
	bool		opened;

	Py_BEGIN_ALLOW_THREADS
	opened = am_batch_open(b->rows, b->count, &b->legacy.form);
	if (opened && nonces != NULL)
		am_batch_seal(b->rows, b->count, keys, (const uint8_t *) nonces);
	else if (opened)
		am_batch_compare(b->rows, b->count, keys, key_count);
	Py_END_ALLOW_THREADS
	return opened ? outcome(b) : PyErr_NoMemory();
}

PyObject *
am_py_seal_batch(PyObject *Py_UNUSED(module), PyObject *args)
{
	batch		b = {0};
	PyObject   *form,
			   *key_tuple,
			   *nonces;
	PyObject   *result = NULL;
	am_data_key key;

	if (PyArg_ParseTuple(args, "O!O!O!S:seal_batch", &PyTuple_Type, &form, &PyTuple_Type, &b.stored,
						 &PyTuple_Type, &key_tuple, &nonces) && am_py_key(key_tuple, &key) && prepare(&b, form) &&
		am_py_require((size_t) PyBytes_Size(nonces) == b.count * key.format->key_len, "each row needs one nonce"))
		result = run(&b, &key, 1, PyBytes_AsString(nonces));
	release(&b);
	return result;
}

PyObject *
am_py_compare_batch(PyObject *Py_UNUSED(module), PyObject *args)
{
	batch		b = {0};
	PyObject   *form,
			   *key_tuples;
	PyObject   *result = NULL;
	am_data_key *keys;
	Py_ssize_t	count,
				read = 0;

	if (!PyArg_ParseTuple(args, "O!O!O!O!:compare_batch", &PyTuple_Type, &form, &PyTuple_Type, &b.stored,
						  &PyTuple_Type, &b.copies, &PyTuple_Type, &key_tuples))
		return NULL;
	count = PyTuple_Size(key_tuples);
	if ((keys = PyMem_Calloc((size_t) count, sizeof(*keys))) == NULL)
		return PyErr_NoMemory();
	while (read < count && am_py_key(PyTuple_GetItem(key_tuples, read), &keys[read]))
		read++;
	if (read == count && prepare(&b, form))
		result = run(&b, keys, (size_t) count, NULL);
	release(&b);
	PyMem_Free(keys);
	return result;
}

PyObject *
am_py_pg_array(PyObject *Py_UNUSED(module), PyObject *args)
{
	unsigned	element;
	PyObject   *items;
	PyObject   *result;
	am_bytes	item;
	size_t		count;
	size_t		len = 20;
	uint8_t    *out;

	if (!PyArg_ParseTuple(args, "IO!:pg_array", &element, &PyTuple_Type, &items))
		return NULL;
	count = (size_t) PyTuple_Size(items);
	for (size_t i = 0; i < count; i++, len += 4 + item.len)
		if (!am_py_item(items, i, &item) || !am_py_require(len + item.len <= INT32_MAX, "the array is too large"))
			return NULL;
	if ((result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t) len)) == NULL)
		return NULL;

	/* One dimension, no flag, the element's type, the length and the lower bound. */
	out = (uint8_t *) PyBytes_AsString(result);
	for (int i = 0; i < 5; i++, out += 4)
		am_store_be32(out, (uint32_t[]) {1, 0, element, (uint32_t) count, 1}[i]);
	for (size_t i = 0; i < count; i++, out += 4 + item.len)
	{
		am_py_item(items, i, &item);
		am_store_be32(out, item.data == NULL ? UINT32_MAX : (uint32_t) item.len);
		if (item.data != NULL)
			memcpy(out + 4, item.data, item.len);
	}
	return result;
}
