#include "arguments.h"

#include "../core/wipe.h"

static bool
view(PyObject *object, am_bytes *bytes)
{
	char	   *data;
	Py_ssize_t	len;

	if (object == NULL || PyBytes_AsStringAndSize(object, &data, &len) < 0)
		return false;
	*bytes = (am_bytes) {(const uint8_t *) data, (size_t) len};
	return true;
}

bool
am_py_item(PyObject *tuple, size_t index, am_bytes *bytes)
{
	PyObject   *item = PyTuple_GetItem(tuple, (Py_ssize_t) index);

	*bytes = (am_bytes) {0};
	return item == Py_None || view(item, bytes);
}

bool
am_py_form(PyObject *tuple, size_t rows, form_argument *argument)
{
	int			storage,
				text,
				is_raw,
				chained,
				padded,
				one_per_row = false;
	PyObject   *secrets,
			   *iv_object;
	am_bytes	iv;
	size_t		count;

	if (!PyArg_ParseTuple(tuple, "iiO!pppS|p", &storage, &text, &PyTuple_Type, &secrets, &is_raw, &chained, &padded,
						  &iv_object, &one_per_row) || !view(iv_object, &iv))
		return false;
	count = (size_t) PyTuple_Size(secrets);
	if (!am_py_require(storage >= 0 && storage < AM_STORAGES && text >= 0 && text < AM_TEXT_RULES && count > 0,
					   "the form needs a known storage and text rule, and a secret") ||
		!am_py_require(!one_per_row || (count == rows && !is_raw), "each OpenPGP message needs one passphrase"))
		return false;
	if ((argument->secrets = PyMem_Calloc(count, sizeof(am_bytes))) == NULL)
		return PyErr_NoMemory() != NULL;
	for (size_t i = 0; i < count; i++)
		if (!am_py_item(secrets, i, &argument->secrets[i]) ||
			!am_py_require(argument->secrets[i].len > 0 || one_per_row, "a secret must not be empty"))
			return false;
	if (is_raw)
		am_raw_init(&argument->raw, argument->secrets[0], iv, chained, padded);
	argument->form = (am_legacy_form) {
		(am_storage) storage, (am_text_rule) text, is_raw ? &argument->raw : NULL, argument->secrets, count, one_per_row
	};
	return true;
}

void
am_py_release_form(form_argument *argument)
{
	PyMem_Free(argument->secrets);
	am_wipe(argument, sizeof(*argument));
}

bool
am_py_key(PyObject *tuple, am_data_key *key)
{
	unsigned	format,
				id;
	PyObject   *secret_object,
			   *lookup_object;
	am_bytes	secret;

	if (!PyArg_ParseTuple(tuple, "IISS", &format, &id, &secret_object, &lookup_object) ||
		!view(secret_object, &secret) || !view(lookup_object, &key->lookup_key))
		return false;
	key->format = am_format_by_id(format);
	key->id = id;
	key->secret = secret.data;
	return am_py_require(key->format != NULL && key->format->key_len == secret.len &&
						 (!key->format->has_lookup || am_lookup_key_is_valid(key->lookup_key)),
						 "the key does not fit its format");
}
