// What the code around Inductor's kernels needs of torch's C++, for NumPy's arrays.
// The worker builds this once, and each compiled graph carries a copy. It computes nothing.

#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/ndarrayobject.h>

#include <stdexcept>

namespace {

// A kernel calls this for each operand, and turns the exception into Python's.
void* data_of(PyObject* array) {
  if (!PyArray_Check(array)) throw std::runtime_error("a kernel has got no array");
  return PyArray_DATA(reinterpret_cast<PyArrayObject*>(array));
}

// A shape and its strides in bytes, read from two tuples whose strides count elements.
struct Layout {
  int ndim = 0;
  npy_intp shape[NPY_MAXDIMS], strides[NPY_MAXDIMS];
  npy_intp size = 1, span = 1;

  bool read(PyObject* sizes, PyObject* steps, npy_intp itemsize) {
    if (!PyTuple_Check(sizes) || !PyTuple_Check(steps) || PyTuple_GET_SIZE(sizes) > NPY_MAXDIMS ||
        PyTuple_GET_SIZE(sizes) != PyTuple_GET_SIZE(steps)) {
      PyErr_SetString(PyExc_TypeError, "expected a shape and its strides");
      return false;
    }
    ndim = static_cast<int>(PyTuple_GET_SIZE(sizes));
    for (int axis = 0; axis < ndim; ++axis) {
      shape[axis] = PyLong_AsSsize_t(PyTuple_GET_ITEM(sizes, axis));
      npy_intp step = PyLong_AsSsize_t(PyTuple_GET_ITEM(steps, axis));
      strides[axis] = step * itemsize;
      size *= shape[axis];
      span += (shape[axis] - 1) * step;
    }
    return !PyErr_Occurred();
  }

  // Without `data`, the array gets memory of its own for `size` elements.
  PyObject* array(PyArray_Descr* dtype, char* data) {
    Py_INCREF(dtype);
    int flags = data ? NPY_ARRAY_WRITEABLE : 0;
    return PyArray_NewFromDescr(&PyArray_Type, dtype, ndim, shape, strides, data, flags, nullptr);
  }

  PyObject* view(PyArrayObject* base, npy_intp offset) {
    PyObject* made = array(PyArray_DESCR(base), PyArray_BYTES(base) + offset * PyArray_ITEMSIZE(base));
    if (!made) return nullptr;
    Py_INCREF(base);
    if (PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(made),
                              reinterpret_cast<PyObject*>(base)) < 0) {
      Py_CLEAR(made);
    }
    return made;
  }
};

// allocate(shape, strides, dtype)
PyObject* allocate(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 3 || !PyArray_DescrCheck(args[2])) {
    return PyErr_Format(PyExc_TypeError, "expected a shape, strides and a dtype");
  }
  auto* dtype = reinterpret_cast<PyArray_Descr*>(args[2]);
  Layout layout;
  if (!layout.read(args[0], args[1], PyDataType_ELSIZE(dtype))) return nullptr;
  if (layout.size <= 0 || layout.span <= layout.size) return layout.array(dtype, nullptr);
  Py_INCREF(dtype);  // There are gaps between the elements.
  PyObject* base = PyArray_Empty(1, &layout.span, dtype, 0);
  if (!base) return nullptr;
  PyObject* made = layout.view(reinterpret_cast<PyArrayObject*>(base), 0);
  Py_DECREF(base);
  return made;
}

// reinterpret(array, shape, strides, offset=0)
PyObject* reinterpret(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count < 3 || count > 4 || !PyArray_Check(args[0])) {
    return PyErr_Format(PyExc_TypeError, "expected an array, a shape, strides and an offset");
  }
  auto* base = reinterpret_cast<PyArrayObject*>(args[0]);
  npy_intp offset = count == 4 ? PyLong_AsSsize_t(args[3]) : 0;
  Layout layout;
  return layout.read(args[1], args[2], PyArray_ITEMSIZE(base)) ? layout.view(base, offset) : nullptr;
}

#if PY_VERSION_HEX >= 0x030C0000
int watcher = -1;
unsigned long long changes = 0;

int count_change(PyDict_WatchEvent, PyObject*, PyObject*, PyObject*) {
  ++changes;
  return 0;
}
#endif

// stamp(dicts) gives a number that grows whenever one of the dicts in a tuple changes.
PyObject* stamp(PyObject*, PyObject* dicts) {
  if (!PyTuple_Check(dicts)) return PyErr_Format(PyExc_TypeError, "expected a tuple");
  unsigned long long total = 0;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(dicts); ++i) {
    PyObject* dict = PyTuple_GET_ITEM(dicts, i);
    if (!PyDict_Check(dict)) return PyErr_Format(PyExc_TypeError, "expected a dict");
#if PY_VERSION_HEX >= 0x030C0000
    if (watcher < 0 && (watcher = PyDict_AddWatcher(count_change)) < 0) return nullptr;
    if (PyDict_Watch(watcher, dict) < 0) return nullptr;
    total = changes;
#else
    total += reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#endif
  }
  return PyLong_FromUnsignedLongLong(total);
}

PyObject* data_getter(PyObject*, PyObject*) {
  return PyLong_FromVoidPtr(reinterpret_cast<void*>(data_of));
}

PyMethodDef methods[] = {
    {"allocate", reinterpret_cast<PyCFunction>(allocate), METH_FASTCALL, nullptr},
    {"reinterpret", reinterpret_cast<PyCFunction>(reinterpret), METH_FASTCALL, nullptr},
    {"stamp", stamp, METH_O, nullptr},
    {"data_getter", data_getter, METH_NOARGS, nullptr},
    {nullptr, nullptr, 0, nullptr},
};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "helper", nullptr, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit_helper() {
  import_array();
  return PyModule_Create(&definition);
}
