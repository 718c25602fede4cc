/* The module's table, and the choice of paths. */
#include "module.h"

#include "../core/paths.h"

/* An "O&" converter. */
static int
to_primitive(PyObject *name, void *primitive)
{
	if (PyUnicode_Check(name) && PyUnicode_CompareWithASCIIString(name, "aes") == 0)
		*(am_primitive *) primitive = AM_AES;
	else if (PyUnicode_Check(name) && PyUnicode_CompareWithASCIIString(name, "s2k") == 0)
		*(am_primitive *) primitive = AM_S2K;
	else
	{
		PyErr_Format(PyExc_ValueError, "the primitive must be 'aes' or 's2k', not %R", name);
		return 0;
	}
	return 1;
}

static PyObject *
path_names(am_primitive primitive)
{
	PyObject   *names = PyList_New(0);
	const char *name;

	for (size_t i = 0; names != NULL && (name = am_path_available(primitive, i)) != NULL; i++)
	{
		PyObject   *item = PyUnicode_FromString(name);

		if (item == NULL || PyList_Append(names, item) < 0)
			Py_CLEAR(names);
		Py_XDECREF(item);
	}
	return names;
}

static PyObject *
paths(PyObject *Py_UNUSED(module), PyObject *name)
{
	am_primitive primitive;

	return to_primitive(name, &primitive) ? path_names(primitive) : NULL;
}

static PyObject *
current_path(PyObject *Py_UNUSED(module), PyObject *name)
{
	am_primitive primitive;

	return to_primitive(name, &primitive) ? PyUnicode_FromString(am_path_current(primitive)) : NULL;
}

static PyObject *
force_path(PyObject *Py_UNUSED(module), PyObject *args)
{
	am_primitive primitive;
	const char *name;
	PyObject   *available;

	if (!PyArg_ParseTuple(args, "O&z:force_path", to_primitive, &primitive, &name))
		return NULL;
	if (am_path_force(primitive, name))
		return Py_BuildValue("");	/* newer headers' Py_RETURN_NONE takes no reference */
	available = path_names(primitive);
	if (available != NULL)
		PyErr_Format(PyExc_ValueError, "this CPU has no path '%s'; choose from %R", name, available);
	Py_XDECREF(available);
	return NULL;
}

static PyMethodDef methods[] = {
	{"paths", paths, METH_O, "The paths that this CPU can run."},
	{"current_path", current_path, METH_O, "The path in use; for s2k, the one that batches take."},
	{"force_path", force_path, METH_VARARGS, "Use this path in the whole process, or with None the best."},
	{"aegis_encrypt", am_py_aegis_encrypt, METH_VARARGS, "The ciphertext, then the tag."},
	{"aegis_decrypt", am_py_aegis_decrypt, METH_VARARGS, "The plaintext, or None if the tag is wrong."},
	{"lookup_tag", am_py_lookup_tag, METH_VARARGS, "A plaintext's tag under a lookup key."},
	{"seal_batch", am_py_seal_batch, METH_VARARGS, "Opens legacy values and seals them."},
	{"compare_batch", am_py_compare_batch, METH_VARARGS, "Compares legacy values with their sealed copies."},
	{"write_batch", am_py_write_batch, METH_VARARGS, "Encrypts values as pgcrypto would."},
	{"pg_array", am_py_pg_array, METH_VARARGS, "An array in the binary form that PostgreSQL receives."},
	{"pgp_open", am_py_pgp_open, METH_VARARGS, "Each message's kind and its data, empty if unopened."},
	{"pgp_literal", am_py_pgp_literal, METH_VARARGS, "The kind and data of an inflated literal packet."},
	{"time_s2k", am_py_time_s2k, METH_VARARGS, "Seconds that deriving these messages' keys takes."},
	{"time_aegis", am_py_time_aegis, METH_VARARGS, "Seconds that repeated encryptions take."},
	{NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
	.m_base = PyModuleDef_HEAD_INIT,
	.m_name = "aegis_migrate.ciphers._native",
	.m_doc = "AEGIS, and a batch opener for pgcrypto's symmetric messages.",
	.m_methods = methods,
};

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC
PyInit__native(void)
{
	am_init();
	return PyModuleDef_Init(&definition);
}
