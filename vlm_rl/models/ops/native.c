/* The two hot spots of decoding on a CPU, in float32. Each has a twin in torch, which the tests hold it to. */

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define TILE 8 /* weight rows at a time. With two columns, that is one cache line of the next tile to fetch */

typedef float lanes __attribute__((vector_size(4 * LANES), aligned(4)));
typedef struct {
    const float *weight, *bias;
    int64_t outputs;
} Linear;

static inline float sum(lanes all) {
    typedef float four __attribute__((vector_size(16)));
    union { lanes whole; four parts[LANES / 4]; } split = {all};
    four total = split.parts[0];
    for (int part = 1; part < LANES / 4; part++) total += split.parts[part];
    return (total[0] + total[2]) + (total[1] + total[3]);
}

/* One row: each lane takes a share of the columns. */
static inline void one_row(const float *tile, const float *row, int64_t inputs, float sums[TILE][LANES]) {
    lanes total[TILE] = {0};
    for (int64_t k = 0; k < inputs; k += LANES)
        for (int i = 0; i < TILE; i++) {
            __builtin_prefetch(tile + TILE * (inputs + k) + i * LANES, 0, 2);
            total[i] += *(const lanes *)(tile + i * inputs + k) * *(const lanes *)(row + k);
        }
    for (int i = 0; i < TILE; i++) sums[i][0] = sum(total[i]);
}

/* Several rows: each lane takes one. */
static inline void many_rows(const float *tile, const lanes *columns, int64_t inputs, float sums[TILE][LANES]) {
    lanes total[TILE] = {0};
    for (int64_t k = 0; k < inputs; k += 2) {
        __builtin_prefetch(tile + TILE * (inputs + k), 0, 2);
        for (int j = 0; j < 2; j++)
            for (int i = 0; i < TILE; i++) total[i] += tile[i * inputs + k + j] * columns[k + j];
    }
    for (int i = 0; i < TILE; i++) *(lanes *)sums[i] = total[i];
}

/* out = rms_norm(x) @ [the linears' weights, one after another].T + biases + residual.
   Each weight is read once, while the next ones are fetched from memory.
   `norm`, `bias` and `residual` may be null. `inputs` is a multiple of 16, and each `outputs` one of TILE. */
void project(int64_t threads, double epsilon, const float *norm, const Linear *linears, int64_t count, int64_t inputs,
             int64_t width, const float *x, int64_t rows, const float *residual, float *scratch, float *out) {
    int64_t block = rows == 1 ? 1 : LANES; /* `scratch` is [blocks, inputs, block] */
    for (int64_t row = 0; row < (rows + block - 1) / block * block; row++) {
        const float *from = x + (row < rows ? row : 0) * inputs;
        float *to = scratch + row / block * block * inputs + row % block, squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int64_t k = 0; k < inputs; k++) squares += from[k] * from[k];
        float scale = 1 / sqrtf(squares / inputs + epsilon);
        for (int64_t k = 0; k < inputs; k++) to[k * block] = norm ? from[k] * scale * norm[k] : from[k];
    }
#pragma omp parallel num_threads(threads)
    for (int64_t index = 0, offset = 0; index < count; offset += linears[index++].outputs) {
        const Linear *linear = linears + index;
#pragma omp for nowait
        for (int64_t n = 0; n < linear->outputs; n += TILE)
            for (int64_t first = 0; first < rows; first += block) {
                float sums[TILE][LANES];
                const float *tile = linear->weight + n * inputs;
                if (rows == 1)
                    one_row(tile, scratch, inputs, sums);
                else
                    many_rows(tile, (const lanes *)(scratch + first * inputs), inputs, sums);
                for (int64_t row = first; row < first + block && row < rows; row++)
                    for (int64_t i = 0, at = row * width + offset + n; i < TILE; i++, at++)
                        out[at] = sums[i][row - first] + (linear->bias ? linear->bias[n + i] : 0) +
                                  (residual ? residual[at] : 0);
            }
    }
}

/* Store each row's new key and value in `own`, and attend to its group's prompt and its own past.
   The layouts are `GroupCache`'s. `size` is a multiple of 16. */
void attend(int64_t threads, double scale, const float *prompt, int64_t prompt_places, const bool *prompt_unused,
            float *own, int64_t groups, int64_t heads, int64_t forks, int64_t places, int64_t size,
            const int64_t *group, const int64_t *fork, const int64_t *length, const float *query, int64_t rows,
            int64_t query_heads, const float *key, const float *value, float *out) {
    int64_t sharing = query_heads / heads, vectors = size / LANES;
    int64_t to_values[2] = {groups * heads * prompt_places * size, groups * heads * forks * places * size};
#pragma omp parallel for collapse(2) num_threads(threads)
    for (int64_t head = 0; head < heads; head++)
        for (int64_t row = 0; row < rows; row++) {
            int64_t cell = group[row] * heads + head, at = (row * heads + head) * size;
            float *own_keys = own + (cell * forks + fork[row]) * places * size;
            memcpy(own_keys + length[row] * size, key + at, size * sizeof(float));
            memcpy(own_keys + length[row] * size + to_values[1], value + at, size * sizeof(float));

            const float *keys[2] = {prompt + cell * prompt_places * size, own_keys};
            int64_t counts[2] = {prompt_places, length[row] + 1};
            while (counts[0] && prompt_unused[group[row] * prompt_places + counts[0] - 1]) counts[0]--;
            for (int64_t start = at * sharing; start < (at + size) * sharing; start += size) {
                float weights[counts[0] + counts[1]], top = -INFINITY, total = 0;
                for (int64_t part = 0, n = 0; part < 2; part++)
                    for (int64_t place = 0; place < counts[part]; place++, n++) {
                        const lanes *left = (const lanes *)(query + start);
                        const lanes *right = (const lanes *)(keys[part] + place * size);
                        lanes products = {0};
                        for (int64_t v = 0; v < vectors; v++) products += left[v] * right[v];
                        weights[n] = sum(products) * (float)scale;
                        top = weights[n] > top ? weights[n] : top;
                    }
                for (int64_t n = 0; n < counts[0] + counts[1]; n++) total += weights[n] = expf(weights[n] - top);
                for (int64_t v = 0; v < vectors; v++) {
                    lanes mixed = {0};
                    for (int64_t part = 0, n = 0; part < 2; part++)
                        for (int64_t place = 0; place < counts[part]; place++, n++)
                            mixed += weights[n] * ((const lanes *)(keys[part] + to_values[part] + place * size))[v];
                    ((lanes *)(out + start))[v] = mixed / total;
                }
            }
        }
}
