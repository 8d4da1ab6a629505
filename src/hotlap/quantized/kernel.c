/* A linear layer in int8, for AVX-512 with VNNI. Each row of the input is rounded to its own range,
   multiplied and scaled back while it is in the cache. Links against nothing. */
#include <immintrin.h>
#include <stdint.h>

/* A tile of 6 rows and 4 vectors of columns fills 24 of the 32 registers. */
enum { ROWS = 6, VECTORS = 4, LANES = 16, COLUMNS = VECTORS * LANES, BLOCK = 8 * ROWS };

typedef struct {
    const float *x;
    const int8_t *weight; /* [columns / 64][depth / 4][64][4] */
    const float *scales, *sums; /* of each column's weights, padded likewise */
    const float *bias; /* or none */
    float *out;
    uint8_t *scratch; /* BLOCK * depth bytes for each thread */
    int64_t rows, inner, columns, depth; /* depth is inner, rounded up to whole vectors */
    int64_t slices, next; /* each block of rows is this many tasks, and the next task to take */
} Job;

/* A row is about `step * (bytes - zero)`. */
typedef struct { float step, zero; } Range;

static inline __mmask16 first_lanes(int64_t count) {
    return count >= LANES ? 0xffff : count > 0 ? (1 << count) - 1 : 0;
}

static Range round_row(const float *x, int64_t count, uint8_t *bytes) {
    __m512 low = _mm512_setzero_ps(), high = low;
    __mmask16 strays = 0;
    for (int64_t i = 0; i < count; i += LANES) {
        __m512 v = _mm512_maskz_loadu_ps(first_lanes(count - i), x + i);
        low = _mm512_min_ps(low, v), high = _mm512_max_ps(high, v);
        strays |= _mm512_fpclass_ps_mask(v, 0x99); /* NaN or infinite */
    }
    float least = _mm512_reduce_min_ps(low), step = _mm512_reduce_max_ps(high) / 255 - least / 255;
    step = step > 1e-30f ? step : 1e-30f;
    float zero = _mm_cvtss_si32(_mm_set_ss(-least / step));
    __m512 factor = _mm512_set1_ps(1 / step), offset = _mm512_set1_ps(zero);
    for (int64_t i = 0; i < count; i += LANES) {
        __m512 v = _mm512_maskz_loadu_ps(first_lanes(count - i), x + i);
        __m512i whole = _mm512_cvtps_epi32(_mm512_fmadd_ps(v, factor, offset));
        whole = _mm512_max_epi32(whole, _mm512_setzero_si512());
        _mm_storeu_si128((__m128i *)(bytes + i), _mm512_cvtusepi32_epi8(whole));
    }
    return (Range){strays ? __builtin_nanf("") : step, zero};
}

#define EACH(index, count) _Pragma("GCC unroll 8") for (int index = 0; index < (count); index++)

/* `rows` is a constant wherever this is inlined, so the sums stay in registers. */
static inline __attribute__((always_inline)) void tile(
    const Job *job, const uint8_t *bytes, const Range *ranges, float *out, int64_t column, int rows
) {
    const int64_t depth = job->depth, columns = job->columns;
    const int8_t *weight = job->weight + column * depth;
    __m512i sums[ROWS][VECTORS];
    EACH(r, rows) EACH(v, VECTORS) sums[r][v] = _mm512_setzero_si512();
    for (int64_t k = 0; k < depth; k += 4, weight += 4 * COLUMNS) {
        __m512i w[VECTORS];
        EACH(v, VECTORS) w[v] = _mm512_loadu_si512(weight + 4 * LANES * v);
        EACH(r, rows) {
            __m512i four = _mm512_broadcastd_epi32(_mm_loadu_si32(bytes + r * depth + k));
            /* With the intrinsic, GCC copies each sum to another register and back. */
            EACH(v, VECTORS)
                __asm__("vpdpbusd %2, %1, %0" : "+v"(sums[r][v]) : "v"(four), "v"(w[v]));
        }
    }
    EACH(v, VECTORS) {
        int64_t at = column + v * LANES;
        __mmask16 lanes = first_lanes(columns - at);
        __m512 scale = _mm512_loadu_ps(job->scales + at), sum = _mm512_loadu_ps(job->sums + at);
        __m512 bias = _mm512_setzero_ps();
        if (job->bias) bias = _mm512_maskz_loadu_ps(lanes, job->bias + at);
        EACH(r, rows) {
            __m512 y = _mm512_cvtepi32_ps(sums[r][v]);
            y = _mm512_fnmadd_ps(_mm512_set1_ps(ranges[r].zero), sum, y);
            y = _mm512_fmadd_ps(y, _mm512_mul_ps(scale, _mm512_set1_ps(ranges[r].step)), bias);
            _mm512_mask_storeu_ps(out + r * columns + at, lanes, y);
        }
    }
}

static void run_task(const Job *job, int64_t task, uint8_t *bytes) {
    int64_t first = task / job->slices * BLOCK, slice = task % job->slices;
    int64_t rows = job->rows - first < BLOCK ? job->rows - first : BLOCK;
    int64_t panels = (job->columns + COLUMNS - 1) / COLUMNS;
    Range ranges[BLOCK];
    const float *x = job->x + first * job->inner;
    for (int64_t r = 0; r < rows; r++)
        ranges[r] = round_row(x + r * job->inner, job->inner, bytes + r * job->depth);
    for (int64_t p = panels * slice / job->slices; p < panels * (slice + 1) / job->slices; p++) {
        float *out = job->out + first * job->columns;
        int64_t r = 0;
#define TILES(count)                                                                             \
    for (; r + count <= rows; r += count)                                                        \
        tile(job, bytes + r * job->depth, ranges + r, out + r * job->columns, p * COLUMNS, count);
        TILES(ROWS) TILES(3) TILES(1)
    }
}

#include "../nn/openmp.h"

static void run_tasks(void *job_) {
    Job *job = job_;
    uint8_t *bytes = job->scratch + (parallel ? thread_number() : 0) * BLOCK * job->depth;
    int64_t task, tasks = (job->rows + BLOCK - 1) / BLOCK * job->slices;
    while ((task = __atomic_fetch_add(&job->next, 1, __ATOMIC_RELAXED)) < tasks)
        run_task(job, task, bytes);
}

void linear(
    const float *x, const int8_t *weight, const float *scales, const float *sums, const float *bias,
    float *out, uint8_t *scratch, int64_t rows, int64_t inner, int64_t columns, int64_t depth,
    int64_t threads
) {
    /* With few rows the threads share out the columns too. */
    int64_t slices = rows < 2 * BLOCK * threads ? threads : 1;
    Job job = {x, weight, scales, sums, bias, out, scratch, rows, inner, columns, depth, slices, 0};
    if (parallel)
        parallel(run_tasks, &job, threads, 0);
    else
        run_tasks(&job);
}
