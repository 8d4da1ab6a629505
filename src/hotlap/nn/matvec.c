/* A matrix times a few fp32 vectors, in about the time that it takes to read the matrix once. */
#include <stdint.h>
#include <stdlib.h>

#include "openmp.h"

/* ROWS × STREAMS sums must fit in the registers, beside the weights. */
#if defined(__AVX512F__)
enum { LANES = 16, ROWS = 5 };
#elif defined(__AVX2__)
enum { LANES = 8, ROWS = 2 };
#else
enum { LANES = 4, ROWS = 2 };
#endif
/* A core reads memory faster from several distant places at once, and when it asks early. */
enum { STREAMS = 4, BYTES_AHEAD = 1024, VECTOR_BYTES = 4 * LANES };

typedef float Floats __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
typedef int32_t Ints __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t Words __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
typedef float Four __attribute__((vector_size(16)));

#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) _Pragma("GCC unroll 8") for (int i = 0; i < (count); i++)

/* A word of 32 bits holds `parts` weights: one fp32, two bf16 or four int8. */
typedef struct {
    const char *weight;
    const float *scales, *bias, *x;
    float *y;
    int64_t rows, inner, columns;
} Job;

INLINE Floats part_of(Words words, int part, int parts) {
    if (parts == 4) return __builtin_convertvector((Ints)(words << (24 - 8 * part)) >> 24, Floats);
    if (parts == 1) return (Floats)words;
    return part ? (Floats)(words & 0xffff0000u) : (Floats)(words << 16);
}

INLINE float one_weight(const char *row, int64_t at, int parts) {
    if (parts == 4) return ((const int8_t *)row)[at];
    if (parts == 1) return ((const float *)row)[at];
    union { uint32_t bits; float value; } word = {(uint32_t)((const uint16_t *)row)[at] << 16};
    return word.value;
}

INLINE float total(Floats sums) {
    union { Floats whole; Four fours[LANES / 4]; } split = {sums};
    Four four = split.fours[0];
    EACH(i, LANES / 4 - 1) four += split.fours[i + 1];
    return (four[0] + four[2]) + (four[1] + four[3]);
}

INLINE void tile(const Job *job, const int64_t *columns, int64_t first, int rows, int parts) {
    const int64_t inner = job->inner, step = LANES * parts, whole = inner / step * step;
    const float *x = job->x + first * inner;
    const char *weights[STREAMS];
    Floats sums[STREAMS][ROWS];
    EACH(s, STREAMS) {
        weights[s] = job->weight + columns[s] * inner * (4 / parts);
        EACH(r, rows) sums[s][r] = (Floats){0};
    }
    for (int64_t at = 0; at < whole; at += step) {
        EACH(s, STREAMS) __builtin_prefetch(weights[s] + at * (4 / parts) + BYTES_AHEAD);
        EACH(part, parts) {
            Floats w[STREAMS];
            EACH(s, STREAMS)
                w[s] = part_of(*(const Words *)(weights[s] + at * (4 / parts)), part, parts);
            EACH(r, rows) {
                Floats values = *(const Floats *)(x + r * inner + at + part * LANES);
                EACH(s, STREAMS) sums[s][r] += w[s] * values;
            }
        }
    }
    float totals[STREAMS][ROWS];
    EACH(s, STREAMS) EACH(r, rows) totals[s][r] = total(sums[s][r]);
    for (int s = 0; s < STREAMS && (!s || columns[s] != columns[0]); s++) {
        const int64_t column = columns[s];
        float scale = job->scales ? job->scales[column] : 1;
        float bias = job->bias ? job->bias[column] : 0;
        for (int r = 0; r < rows; r++) {
            float sum = totals[s][r];
            _Pragma("GCC unroll 1") for (int64_t at = whole; at < inner; at++)
                sum += one_weight(weights[s], at, parts) * x[r * inner + at];
            job->y[(first + r) * job->columns + column] = sum * scale + bias;
        }
    }
}

INLINE void share(const Job *job, int parts) {
    const int64_t gap = (job->columns + STREAMS - 1) / STREAMS;
    const int threads = parallel ? team_size() : 1, thread = parallel ? thread_number() : 0;
    for (int64_t at = gap * thread / threads; at < gap * (thread + 1) / threads; at++) {
        int64_t columns[STREAMS]; /* a stream that has run out repeats the first */
        EACH(s, STREAMS) columns[s] = at + s * gap < job->columns ? at + s * gap : at;
        for (int64_t first = 0; first < job->rows; first += ROWS) {
            const int64_t rows = job->rows - first < ROWS ? job->rows - first : ROWS;
            EACH(r, ROWS) if (rows == r + 1) tile(job, columns, first, r + 1, parts);
        }
    }
}

static void share_fp32(void *job) { share(job, 1); }
static void share_bf16(void *job) { share(job, 2); }
static void share_int8(void *job) { share(job, 4); }

/* Puts x in the order in which `part_of` gives the weights. */
INLINE void arrange(const float *x, float *out, int64_t rows, int64_t inner, int parts) {
    for (; rows; rows--, x += inner, out += inner) {
        int64_t at = 0;
        for (; at + LANES * parts <= inner; at += LANES * parts)
            for (int lane = 0; lane < LANES; lane++)
                EACH(part, parts) out[at + part * LANES + lane] = x[at + lane * parts + part];
        for (; at < inner; at++) out[at] = x[at];
    }
}

/* y = x @ weight.T * scales + bias. Returns 0 if there is no memory for it. */
int matvec(const char *weight, const float *scales, const float *bias, const float *x, float *y,
           int64_t rows, int64_t inner, int64_t columns, int parts, int threads) {
    char *room = parts > 1 ? malloc(rows * inner * 4 + VECTOR_BYTES) : 0;
    if (parts > 1) {
        if (!room) return 0;
        float *arranged = (float *)(room + (-(uintptr_t)room % VECTOR_BYTES));
        if (parts == 2) arrange(x, arranged, rows, inner, 2);
        else arrange(x, arranged, rows, inner, 4);
        x = arranged;
    }
    Job job = {weight, scales, bias, x, y, rows, inner, columns};
    void (*work)(void *) = parts == 1 ? share_fp32 : parts == 2 ? share_bf16 : share_int8;
    if (parallel) parallel(work, &job, threads, 0);
    else work(&job);
    free(room);
    return 1;
}
