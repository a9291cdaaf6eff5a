// The kernels that ops.yaml lists. Their prototypes are in the generated audio.h.

#include <math.h>

#include "audio.h"

static bool is_signal(const DLTensor *x) { return x->ndim == 2 && x->shape[1] > 0 && opscript_is(x, kDLFloat, 32); }

int audio_peak(opscript_call *call, const DLTensor *self, audio_peak_result *result) {
    if (!is_signal(self)) return opscript_fail(call, "expected a float32 matrix with at least one column");
    int64_t rows = self->shape[0], columns = self->shape[1];
    result->level = opscript_empty(call, self->dtype, 1, &rows);
    result->position = opscript_empty(call, (DLDataType){kDLInt, 64, 1}, 1, &rows);
    if (!result->level || !result->position) return opscript_fail(call, "out of memory");

    float *level = result->level->data;
    int64_t *position = result->position->data;
    for (int64_t row = 0; row < rows; row++) {
        const float *x = (const float *)self->data + row * columns;
        int64_t best = 0;
        for (int64_t i = 1; i < columns; i++)
            if (fabsf(x[i]) > fabsf(x[best])) best = i;
        level[row] = fabsf(x[best]);
        position[row] = best;
    }
    return 0;
}

int audio_smooth_(opscript_call *call, const DLTensor *self, double weight, const DLTensor **result) {
    if (!is_signal(self)) return opscript_fail(call, "expected a float32 matrix with at least one column");
    int64_t rows = self->shape[0], columns = self->shape[1];
    for (int64_t row = 0; row < rows; row++) {
        float *x = (float *)self->data + row * columns;
        for (int64_t i = 1; i < columns; i++) x[i] += (float)weight * (x[i - 1] - x[i]);
    }
    *result = self;
    return 0;
}
