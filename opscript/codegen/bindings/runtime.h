#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#ifndef OPSCRIPT_RUNTIME_1
#define OPSCRIPT_RUNTIME_1

#if defined(__has_include)
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#endif
#endif

#ifndef DLPACK_DLPACK_H_  // The part of DLPack that kernels need.
enum { kDLCPU = 1 };
enum { kDLInt = 0, kDLUInt = 1, kDLFloat = 2, kDLBfloat = 4, kDLComplex = 5, kDLBool = 6 };
enum { kDLFloat8_e4m3fn = 10, kDLFloat8_e4m3fnuz = 11, kDLFloat8_e5m2 = 12, kDLFloat8_e5m2fnuz = 13 };
typedef struct { int32_t device_type, device_id; } DLDevice;
typedef struct { uint8_t code, bits; uint16_t lanes; } DLDataType;
typedef struct {
    void *data;
    DLDevice device;
    int32_t ndim;
    DLDataType dtype;
    int64_t *shape;
    int64_t *strides;
    uint64_t byte_offset;
} DLTensor;
#endif

// `real` holds any Scalar; `integer` holds it exactly where `is_integer`.
typedef struct { double real; int64_t integer; bool is_integer; } opscript_scalar;
typedef struct { const bool *items; int64_t size; } opscript_bools;
typedef struct { const int64_t *items; int64_t size; } opscript_ints;
typedef struct { const double *items; int64_t size; } opscript_floats;
typedef struct { const DLTensor *const *items; int64_t size; } opscript_tensors;

// One call of a kernel. The caller owns all that `allocate` gives, and frees what is not returned.
typedef struct opscript_call {
    DLTensor *(*allocate)(struct opscript_call *, const DLDataType *, int32_t ndim, const int64_t *shape);
    char message[256];
} opscript_call;

// Any kernel, boxed: each pointer is to one value, and is NULL for an argument that is None.
typedef int (*opscript_boxed)(opscript_call *call, void *const *arguments, void *const *results);
typedef struct { const char *schema; opscript_boxed kernel; const char *shape_rule; bool method; } opscript_operator;

// A new tensor, contiguous and not initialised, or NULL if there is no room for it.
static inline DLTensor *opscript_empty(opscript_call *call, DLDataType dtype, int32_t ndim, const int64_t *shape) {
    return call->allocate(call, &dtype, ndim, shape);
}

// Memory that lasts until the results have been read: for work, and for the items of a list that is returned.
static inline void *opscript_scratch(opscript_call *call, int64_t bytes) {
    DLDataType byte = {kDLUInt, 8, 1};
    DLTensor *tensor = opscript_empty(call, byte, 1, &bytes);
    return tensor ? tensor->data : NULL;
}

static inline int64_t opscript_numel(const DLTensor *tensor) {
    int64_t count = 1;
    for (int32_t dim = 0; dim < tensor->ndim; dim++) count *= tensor->shape[dim];
    return count;
}

static inline bool opscript_is(const DLTensor *tensor, int code, int bits) {
    return tensor->dtype.code == code && tensor->dtype.bits == bits;
}

// `return opscript_fail(call, "...", ...)` raises a RuntimeError with this message, formatted as by printf.
static inline int opscript_fail(opscript_call *call, const char *format, ...) {
    va_list details;
    va_start(details, format);
    vsnprintf(call->message, sizeof call->message, format, details);
    va_end(details);
    return 1;
}

#endif
