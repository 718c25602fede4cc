/* Lookup tags for Python. */
#include "module.h"

#include "../core/lookup.h"

PyObject *
am_py_lookup_tag(PyObject *Py_UNUSED(module), PyObject *args)
{
	Py_buffer	key,
				plain;
	uint8_t		tag[AM_LOOKUP_TAG_LEN];
	PyObject   *result = NULL;

	if (!PyArg_ParseTuple(args, "y*y*:lookup_tag", &key, &plain))
		return NULL;
	if (am_lookup_key_is_valid(bytes_of(&key)))
	{
		am_lookup_tag(tag, bytes_of(&key), bytes_of(&plain));
		result = PyBytes_FromStringAndSize((const char *) tag, sizeof(tag));
	}
	else
		PyErr_SetString(PyExc_ValueError, "a lookup key is 32 bytes, and then a normaliser's name");
	PyBuffer_Release(&key);
	PyBuffer_Release(&plain);
	return result;
}
