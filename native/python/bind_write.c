/* The writer of legacy values, for Python. */
#include "arguments.h"

#include "../core/pgp_write.h"

/* This also covers a raw message's padding. */
#define MESSAGE_ROOM(draft) am_pgp_write_bound((draft).content.len)

static bool
encrypt_all(am_pgp_draft *drafts, size_t count, const am_legacy_form *form, const am_pgp_options *options,
			const char *random)
{
	bool		has_memory = true;

	Py_BEGIN_ALLOW_THREADS
	if (form->raw == NULL)
		has_memory = am_pgp_write(drafts, count, options, form->passphrases[0], (const uint8_t *) random);
	else
		for (size_t i = 0; i < count; i++)
			drafts[i].out_len = am_raw_encrypt(form->raw, drafts[i].out, drafts[i].content);
	Py_END_ALLOW_THREADS
	return has_memory;
}

/* None for a plaintext that has no message. */
static PyObject *
stored_value(am_storage storage, const am_pgp_draft *draft)
{
	const am_bytes message = {draft->out, draft->out_len};
	uint8_t    *text;
	PyObject   *result;

	if (message.len == 0)
		return Py_BuildValue("");
	if (storage == AM_STORED_BYTEA)
		return am_py_bytes(message);
	if ((text = PyMem_Malloc(am_stored_bound(storage, message.len))) == NULL)
		return PyErr_NoMemory();
	result = am_py_bytes((am_bytes) {text, am_stored_encode(storage, text, message)});
	PyMem_Free(text);
	return result;
}

/* drafts has an item for each of the contents. */
static PyObject *
write_all(am_pgp_draft *drafts, PyObject *contents, const am_legacy_form *form, const am_pgp_options *options,
		  const char *random)
{
	const size_t count = (size_t) PyTuple_Size(contents);
	size_t		total = 0;
	uint8_t    *room;
	PyObject   *result;

	for (size_t i = 0; i < count; i++)
	{
		if (!am_py_item(contents, i, &drafts[i].content) ||
			!am_py_require(drafts[i].content.data != NULL, "a content must not be None"))
			return NULL;
		drafts[i].passphrase = form->passphrases[form->one_per_row ? i : 0];
		if (!am_py_require(drafts[i].passphrase.len > 0, "a secret must not be empty"))
			return NULL;
		if (__builtin_add_overflow(total, MESSAGE_ROOM(drafts[i]), &total))
			return PyErr_NoMemory();
	}
	if ((room = PyMem_Malloc(total)) == NULL)
		return PyErr_NoMemory();
	for (size_t i = 0, at = 0; i < count; at += MESSAGE_ROOM(drafts[i]), i++)
		drafts[i].out = room + at;

	result = encrypt_all(drafts, count, form, options, random) ? PyList_New((Py_ssize_t) count) : PyErr_NoMemory();
	for (size_t i = 0; i < count && result != NULL; i++)
		if (!am_py_set(result, i, stored_value(form->storage, &drafts[i])))
			Py_CLEAR(result);
	PyMem_Free(room);
	return result;
}

PyObject *
am_py_write_batch(PyObject *Py_UNUSED(module), PyObject *args)
{
	form_argument legacy = {0};
	PyObject   *form,
			   *contents,
			   *random;
	PyObject   *result = NULL;
	am_pgp_options options;
	am_pgp_draft *drafts;
	int			key_len,
				session_key_len;
	size_t		count;

	if (!PyArg_ParseTuple(args, "O!O!(iiii)S:write_batch", &PyTuple_Type, &form, &PyTuple_Type, &contents,
						  &key_len, &session_key_len, &options.s2k_mode, &options.coded_count, &random))
		return NULL;
	options.key_len = (size_t) key_len;
	options.session_key_len = (size_t) session_key_len;
	count = (size_t) PyTuple_Size(contents);
	if ((drafts = PyMem_Calloc(count, sizeof(*drafts))) == NULL)
		return PyErr_NoMemory();
	if (am_py_form(form, count, &legacy) && am_py_require(am_pgp_options_valid(&options), "the options are not valid") &&
		am_py_require((size_t) PyBytes_Size(random) >= count * AM_PGP_RANDOM_LEN, "too few random bytes"))
		result = write_all(drafts, contents, &legacy.form, &options, PyBytes_AsString(random));
	am_py_release_form(&legacy);
	PyMem_Free(drafts);
	return result;
}
