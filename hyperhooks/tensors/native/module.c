/* hyperhooks.tensors._kernel. Addresses are trusted; fallback.py documents `measure` and `norms`. */
#include <Python.h>
#include <stddef.h>
#include <stdlib.h>

#include "kernel.h"

/* Below this, getting the GIL back from a busy thread would take far longer than the work. */
enum { ELEMENTS_TO_RELEASE_GIL = 32 * ROW };

static const Path *usable[3], *path;
static int usable_count;

static void find_paths(void) {
    usable_count = 0;
#ifdef __x86_64__
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        usable[usable_count++] = &AVX512_PATH;
    if (avx2) usable[usable_count++] = &AVX2_PATH;
#endif
    usable[usable_count++] = &PORTABLE_PATH;
    path = usable[0];
}

static PyObject *refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return NULL;
}

static const Plan *read_plan(PyObject *bytes) {
    char *words;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(bytes, &words, &size) < 0) return NULL;
    const Plan *plan = (const Plan *)words;
    if ((size_t)size > sizeof *plan && (uint64_t)plan->format < FORMAT_COUNT && plan->memory_axes > 0 &&
        plan->index_axes > 0 &&
        (size_t)size == sizeof *plan + (plan->memory_axes + plan->index_axes) * sizeof(Axis))
        return plan;
    return (const Plan *)refuse("not a plan");
}

static PyObject *py_measure(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    if (count != 5) return refuse("measure takes address, plan, per_sample, fingerprint and threads");
    const Plan *plan = read_plan(args[1]);
    if (!plan) return NULL;
    const char *data = PyLong_AsVoidPtr(args[0]);
    int per_sample = PyObject_IsTrue(args[2]), fingerprint = PyObject_IsTrue(args[3]);
    int threads = PyLong_AsLong(args[4]);
    if (PyErr_Occurred()) return NULL;

    Stats stats;
    PyThreadState *state = plan_count(plan) >= ELEMENTS_TO_RELEASE_GIL ? PyEval_SaveThread() : NULL;
    measure(path, data, plan, per_sample, threads, &stats);
    if (state) PyEval_RestoreThread(state);
    if (!fingerprint) memset(&stats.checksum, 0, sizeof stats - offsetof(Stats, checksum));
    return PyBytes_FromStringAndSize((const char *)&stats, sizeof stats);
}

static bool read_buffers(PyObject *addresses, PyObject *counts, PyObject *codes, Buffer *buffers, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < count; i++) {
        buffers[i].data = PyLong_AsVoidPtr(PyList_GetItem(addresses, i));
        buffers[i].count = PyLong_AsLongLong(PyList_GetItem(counts, i));
        buffers[i].format = PyLong_AsLong(PyList_GetItem(codes, i));
        if (PyErr_Occurred()) return false;
        if (buffers[i].count < 0 || (unsigned)buffers[i].format >= FORMAT_COUNT) return refuse("not a buffer");
    }
    return true;
}

static PyObject *py_norms(PyObject *module, PyObject *args) {
    PyObject *addresses, *counts, *codes, *bytes = NULL;
    int threads;
    if (!PyArg_ParseTuple(args, "O!O!O!i", &PyList_Type, &addresses, &PyList_Type, &counts, &PyList_Type, &codes,
                          &threads))
        return NULL;
    Py_ssize_t count = PyList_Size(addresses);
    if (PyList_Size(counts) != count || PyList_Size(codes) != count) return refuse("lists of unequal length");
    Buffer *buffers = malloc(count * (sizeof(Buffer) + sizeof(double)) + 1);
    if (!buffers) return PyErr_NoMemory();
    double *results = (double *)(buffers + count);
    if (read_buffers(addresses, counts, codes, buffers, count)) {
        PyThreadState *state = PyEval_SaveThread();
        bool done = norms(path, buffers, count, threads, results);
        PyEval_RestoreThread(state);
        bytes = done ? PyBytes_FromStringAndSize((char *)results, count * sizeof *results) : PyErr_NoMemory();
    }
    free(buffers);
    return bytes;
}

static PyObject *py_path(PyObject *module, PyObject *unused) { return PyUnicode_FromString(path->name); }

static PyObject *py_use(PyObject *module, PyObject *args) {
    const char *name;
    if (!PyArg_ParseTuple(args, "s", &name)) return NULL;
    for (int i = 0; i < usable_count; i++)
        if (strcmp(usable[i]->name, name) == 0) {
            path = usable[i];
            Py_RETURN_TRUE;
        }
    Py_RETURN_FALSE;
}

static PyMethodDef methods[] = {
    {"measure", (PyCFunction)(void (*)(void))py_measure, METH_FASTCALL, "The statistics of one tensor."},
    {"norms", py_norms, METH_VARARGS, "The L2 norms of many buffers."},
    {"path", py_path, METH_NOARGS, "The name of the instruction set in use."},
    {"use", py_use, METH_VARARGS, "Switch to the named instruction set. False if this CPU lacks it."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};

__attribute__((visibility("default"))) PyObject *PyInit__kernel(void) {
    fill_tables();
    find_paths();
    prepare_threads();
    return PyModule_Create(&definition);
}
