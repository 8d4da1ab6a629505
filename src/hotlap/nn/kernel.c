/* FastSwish on the CPU, in loops that the compiler vectorises. Links against nothing. */
#include <stdint.h>

#include "openmp.h"

typedef void Loop(const void *x, const void *upstream, void *out, int64_t begin, int64_t end);
typedef union { uint32_t bits; float value; } Word;

static inline float from_bfloat16(uint16_t half) {
    return (Word){.bits = (uint32_t)half << 16}.value;
}

/* Rounds to nearest, ties to even. */
static inline uint16_t to_bfloat16(float value) {
    uint32_t bits = (Word){.value = value}.bits;
    return (value != value ? 0x7fc00000u : bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

/* `out` may be one of the inputs: each element is read before it is written. */
#define LOOP(name, Stored, Real, load, store)                                                    \
    void name(const void *x_, const void *upstream_, void *out_, int64_t begin, int64_t end) {   \
        const Stored *x = x_, *upstream = upstream_;                                             \
        Stored *out = out_;                                                                      \
        const Real scale = (Real)1 / 81;                                                         \
        if (upstream) {                                                                          \
            _Pragma("omp simd") for (int64_t i = begin; i < end; i++) {                          \
                Real v = load(x[i]), inverse = 1 / (v < -3 ? v : -3);                            \
                Real slope = v < -3 ? 2 * inverse * inverse * inverse : (26 * v + 42) * scale;   \
                out[i] = store((v > 3 ? 1 : slope) * load(upstream[i]));                         \
            }                                                                                    \
        } else {                                                                                 \
            _Pragma("omp simd") for (int64_t i = begin; i < end; i++) {                          \
                Real v = load(x[i]), inverse = 1 / (v < -3 ? v : -3);                            \
                Real below = v < -3 ? -inverse * inverse : v * (13 * v + 42) * scale;            \
                out[i] = store(v > 3 ? v : below);                                               \
            }                                                                                    \
        }                                                                                        \
    }

LOOP(loop_float32, float, float, , )
LOOP(loop_float64, double, double, , )
LOOP(loop_bfloat16, uint16_t, float, from_bfloat16, to_bfloat16)

typedef struct { Loop *loop; const void *x, *upstream; void *out; int64_t count; } Job;

static void run_share(void *job_) {
    Job *job = job_;
    int64_t share = (job->count / team_size() + 64) / 64 * 64; /* whole cache lines */
    int64_t begin = share * thread_number(), end = begin + share;
    job->loop(job->x, job->upstream, job->out, begin, end < job->count ? end : job->count);
}

void run(Loop *loop, const void *x, const void *upstream, void *out, int64_t count, int threads) {
    Job job = {loop, x, upstream, out, count};
    if (parallel && threads > 1)
        parallel(run_share, &job, threads, 0);
    else
        loop(x, upstream, out, 0, count);
}
