/* What the batch functions share: their arguments, borrowed from tuples of bytes that outlive the call. */
#ifndef AM_ARGUMENTS_H
#define AM_ARGUMENTS_H

#include "module.h"

#include "../core/batch.h"

typedef struct
{
	am_legacy_form form;
	am_raw		raw;
	am_bytes   *secrets;
} form_argument;

/* None gives empty bytes with no data. All of these set an exception if they return false. */
extern bool am_py_item(PyObject *tuple, size_t index, am_bytes *bytes);

/* Reads ciphers.fast_path.Form into a zeroed struct. Release it, whatever the result. */
extern bool am_py_form(PyObject *tuple, size_t rows, form_argument *argument);
extern void am_py_release_form(form_argument *argument);

/* Reads (format, id, secret, lookup key). */
extern bool am_py_key(PyObject *tuple, am_data_key *key);

static inline bool
am_py_require(bool condition, const char *message)
{
	if (!condition)
		PyErr_SetString(PyExc_ValueError, message);
	return condition;
}

static inline PyObject *
am_py_bytes(am_bytes bytes)
{
	return PyBytes_FromStringAndSize((const char *) bytes.data, (Py_ssize_t) bytes.len);
}

/* Takes over the item, which may be NULL after an error. */
static inline bool
am_py_set(PyObject *list, size_t index, PyObject *item)
{
	return item != NULL && PyList_SetItem(list, (Py_ssize_t) index, item) == 0;
}

#endif
