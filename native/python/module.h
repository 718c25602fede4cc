/* aegis_migrate.ciphers._native. Its functions are described in _native.pyi. */
#ifndef AM_MODULE_H
#define AM_MODULE_H

#ifndef Py_LIMITED_API
#define Py_LIMITED_API 0x030B0000
#endif
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <time.h>

#include "../core/aegis.h"

extern PyObject *am_py_aegis_encrypt(PyObject *module, PyObject *args);
extern PyObject *am_py_aegis_decrypt(PyObject *module, PyObject *args);
extern PyObject *am_py_time_aegis(PyObject *module, PyObject *args);
extern PyObject *am_py_lookup_tag(PyObject *module, PyObject *args);
extern PyObject *am_py_seal_batch(PyObject *module, PyObject *args);
extern PyObject *am_py_compare_batch(PyObject *module, PyObject *args);
extern PyObject *am_py_write_batch(PyObject *module, PyObject *args);
extern PyObject *am_py_pg_array(PyObject *module, PyObject *args);
extern PyObject *am_py_pgp_open(PyObject *module, PyObject *args);
extern PyObject *am_py_pgp_literal(PyObject *module, PyObject *args);
extern PyObject *am_py_time_s2k(PyObject *module, PyObject *args);

static inline am_bytes
bytes_of(const Py_buffer *view)
{
	return (am_bytes) {view->buf, (size_t) view->len};
}

static inline double
seconds_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double) now.tv_sec + (double) now.tv_nsec / 1e9;
}

#endif
