/* AEGIS for Python. */
#include "module.h"

/* Below this, taking the GIL back would cost more than the work. */
#define RELEASE_GIL_FROM 65536

static bool
check_sizes(Py_ssize_t key_len, Py_ssize_t nonce_len, Py_ssize_t tag_len)
{
	if (key_len != 16 && key_len != 32)
		PyErr_Format(PyExc_ValueError, "the key must have 16 or 32 bytes, not %zd", key_len);
	else if (nonce_len != key_len)
		PyErr_Format(PyExc_ValueError, "the nonce must have %zd bytes, like the key, not %zd", key_len, nonce_len);
	else if (tag_len != 16 && tag_len != 32)
		PyErr_Format(PyExc_ValueError, "the tag must have 16 or 32 bytes, not %zd", tag_len);
	else
		return true;
	return false;
}

static PyObject *
transform(const am_aegis_params *params, am_bytes input, bool decrypting)
{
	PyObject   *result;
	PyThreadState *thread;
	uint8_t    *out;
	size_t		out_len;
	bool		authentic = true;

	if (decrypting && input.len < params->tag_len)
		return Py_BuildValue("");
	out_len = decrypting ? input.len - params->tag_len : input.len + params->tag_len;
	result = PyBytes_FromStringAndSize(NULL, (Py_ssize_t) out_len);
	if (result == NULL)
		return NULL;
	out = (uint8_t *) PyBytes_AsString(result);

	thread = input.len >= RELEASE_GIL_FROM ? PyEval_SaveThread() : NULL;
	if (decrypting)
		authentic = am_aegis_decrypt(params, out, input.data, out_len);
	else
		am_aegis_encrypt(params, out, input.data, input.len);
	if (thread != NULL)
		PyEval_RestoreThread(thread);

	if (authentic)
		return result;
	Py_DECREF(result);
	return Py_BuildValue("");
}

static PyObject *
parse_and_transform(PyObject *args, const char *format, bool decrypting)
{
	Py_buffer	key,
				nonce,
				input,
				ad;
	Py_ssize_t	tag_len;
	PyObject   *result = NULL;

	if (!PyArg_ParseTuple(args, format, &key, &nonce, &input, &ad, &tag_len))
		return NULL;
	if (check_sizes(key.len, nonce.len, tag_len))
	{
		const am_aegis_params params = {(size_t) key.len, (size_t) tag_len, key.buf, nonce.buf, {bytes_of(&ad)}};

		result = transform(&params, bytes_of(&input), decrypting);
	}
	PyBuffer_Release(&key);
	PyBuffer_Release(&nonce);
	PyBuffer_Release(&input);
	PyBuffer_Release(&ad);
	return result;
}

PyObject *
am_py_aegis_encrypt(PyObject *Py_UNUSED(module), PyObject *args)
{
	return parse_and_transform(args, "y*y*y*y*n:aegis_encrypt", false);
}

PyObject *
am_py_aegis_decrypt(PyObject *Py_UNUSED(module), PyObject *args)
{
	return parse_and_transform(args, "y*y*y*y*n:aegis_decrypt", true);
}

PyObject *
am_py_time_aegis(PyObject *Py_UNUSED(module), PyObject *args)
{
	static const uint8_t zeros[32];
	am_aegis_params params = {.tag_len = 32, .key = zeros, .nonce = zeros};
	Py_ssize_t	key_len,
				size,
				repeats;
	uint8_t    *plain;
	double		seconds;

	if (!PyArg_ParseTuple(args, "nnn:time_aegis", &key_len, &size, &repeats) || !check_sizes(key_len, key_len, 32))
		return NULL;
	if (size < 0 || repeats < 0)
		return PyErr_Format(PyExc_ValueError, "the size and the repeats must not be negative");
	params.key_len = (size_t) key_len;
	plain = PyMem_Calloc(2, (size_t) size + params.tag_len);
	if (plain == NULL)
		return PyErr_NoMemory();

	Py_BEGIN_ALLOW_THREADS
	seconds = seconds_now();
	for (Py_ssize_t i = 0; i < repeats; i++)
		am_aegis_encrypt(&params, plain + size, plain, (size_t) size);
	seconds = seconds_now() - seconds;
	Py_END_ALLOW_THREADS

	PyMem_Free(plain);
	return PyFloat_FromDouble(seconds);
}
