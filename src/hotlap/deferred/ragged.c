/* Attention on packed tokens, for AVX-512. A vector holds one feature or score of 16 queries, so
   softmax needs no sum across lanes. Links against nothing. */
#include <immintrin.h>
#include <stdint.h>

/* As in ragged.py. A head's width is a multiple of LANES. */
enum { LANES = 16, TILE = 8, HEADS = 4, MOST_KEYS = 512, WIDEST = 128 };

typedef struct {
    const float *query, *key, *value; /* each [tokens, heads, width] */
    float *out;
    /* Where each sample begins, and how many of its first keys each query sees. */
    const int32_t *query_starts, *key_starts, *counts;
    int64_t samples, heads, key_heads, width;
    float scale;
    int64_t next; /* the next task to take */
} Job;

#define EACH(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); index++)
#define ALL _mm512_set1_ps

/* Of x <= 0, within two roundings. NaN stays NaN. */
static inline __m512 exponential(__m512 x) {
    x = _mm512_max_ps(ALL(-60), x); /* subnormal weights would be slow */
    __m512 twos = _mm512_roundscale_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT);
    x = _mm512_fmadd_ps(twos, ALL(2.12194440e-4f), _mm512_fnmadd_ps(twos, ALL(0.693359375f), x));
    __m512 sum = ALL(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    EACH(i, 7) sum = _mm512_fmadd_ps(sum, x, ALL(terms[i]));
    return _mm512_scalef_ps(sum, twos);
}

/* Of 16 by 16 values. Gathers would be several times slower. */
static inline void transpose(__m512 *v) {
    const __m512i even =
        _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    const __m512i odd = _mm512_add_epi32(even, _mm512_set1_epi32(1));
    EACH(round, 4) {
        __m512 next[LANES];
        EACH(i, LANES)
            next[i] = _mm512_permutex2var_ps(v[2 * i % 16], i < 8 ? even : odd, v[2 * i % 16 + 1]);
        EACH(i, LANES) v[i] = next[i];
    }
}

/* Up to 16 queries of one head. `key` and `value` are [width / 16][length][16]. */
static void attend(
    const Job *job, int64_t first, int rows, int64_t head, const float *key, const float *value,
    int length
) {
    const int64_t width = job->width, step = job->heads * width, at = first * step + head * width;
    const __m512i counts = _mm512_maskz_loadu_epi32((1 << rows) - 1, job->counts + first);
    const int keys = _mm512_reduce_max_epi32(counts);
    __m512 query[WIDEST], scores[MOST_KEYS], highest = ALL(-__builtin_inff()), total = ALL(0);

    for (int d = 0; d < width; d += LANES) {
        EACH(r, LANES) query[d + r] = _mm512_loadu_ps(job->query + at + (r < rows) * r * step + d);
        transpose(query + d);
    }
    for (int j = 0; j < keys; j += TILE) {
        __m512 sums[TILE];
        EACH(t, TILE) sums[t] = ALL(0);
        for (int d = 0; d < width; d += LANES) {
            const float *tile = key + d * length + j * LANES;
            EACH(e, LANES) EACH(t, TILE)
                sums[t] = _mm512_fmadd_ps(query[d + e], ALL(tile[t * LANES + e]), sums[t]);
        }
        EACH(t, TILE) {
            __mmask16 sees = _mm512_cmpgt_epi32_mask(counts, _mm512_set1_epi32(j + t));
            scores[j + t] = sums[t] * job->scale;
            highest = _mm512_mask_max_ps(highest, sees, highest, scores[j + t]);
        }
    }
    for (int j = 0; j < keys; j++) {
        __mmask16 sees = _mm512_cmpgt_epi32_mask(counts, _mm512_set1_epi32(j));
        total += scores[j] = _mm512_maskz_mov_ps(sees, exponential(scores[j] - highest));
    }
    for (int d = 0; d < width; d += LANES) {
        __m512 sums[LANES], share = 1 / total;
        const float *row = value + d * length;
        EACH(e, LANES) sums[e] = ALL(0);
        for (int j = 0; j < keys; j++, row += LANES)
            EACH(e, LANES) sums[e] = _mm512_fmadd_ps(scores[j], ALL(row[e]), sums[e]);
        EACH(e, LANES) sums[e] *= share;
        transpose(sums);
        EACH(r, LANES) if (r < rows) _mm512_storeu_ps(job->out + at + r * step + d, sums[r]);
    }
}

/* A head's keys and values are copied together first, or they would share few sets of the cache. */
static void run_head(const Job *job, int64_t sample, int64_t head) {
    const int64_t width = job->width, step = job->key_heads * width;
    const int64_t at = job->key_starts[sample] * step + head * job->key_heads / job->heads * width;
    const int keys = job->key_starts[sample + 1] - job->key_starts[sample];
    const int length = (keys / TILE + 1) * TILE, end = job->query_starts[sample + 1];
    __m512 key[width / LANES][length], value[width / LANES][length];
    for (int j = 0; j < length; j++)
        for (int d = 0; d < width; d += LANES) {
            int64_t place = at + j * step + d;
            key[d / LANES][j] = j < keys ? _mm512_loadu_ps(job->key + place) : ALL(0);
            value[d / LANES][j] = j < keys ? _mm512_loadu_ps(job->value + place) : ALL(0);
        }
    for (int first = job->query_starts[sample]; first < end; first += LANES) {
        int rows = end - first < LANES ? end - first : LANES;
        attend(job, first, rows, head, (const float *)key, (const float *)value, length);
    }
}

/* A task is a few heads of one sample, so that it reads whole stretches of memory. */
static void run_tasks(void *job_) {
    Job *job = job_;
    const int64_t parts = (job->heads + HEADS - 1) / HEADS;
    int64_t task;
    while ((task = __atomic_fetch_add(&job->next, 1, __ATOMIC_RELAXED)) < job->samples * parts)
        for (int i = 0, head = task % parts * HEADS; i < HEADS && head < job->heads; i++, head++)
            run_head(job, task / parts, head);
}

#include "../nn/openmp.h"

void attention(
    const float *query, const float *key, const float *value, float *out,
    const int32_t *query_starts, const int32_t *key_starts, const int32_t *counts,
    int64_t samples, int64_t heads, int64_t key_heads, int64_t width, int64_t threads, float scale
) {
    Job job = {
        query, key, value, out, query_starts, key_starts, counts,
        samples, heads, key_heads, width, scale, 0,
    };
    if (parallel)
        parallel(run_tasks, &job, threads, 0);
    else
        run_tasks(&job);
}
