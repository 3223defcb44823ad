// Causal attention over a packed row in float32, and its gradient, with no matrix of probabilities kept.
// A task is one key head of one sequence. Its queries, of every head that shares that one, go through in blocks that
// lie across the vectors' lanes, so the softmax never sums over a vector.

#include <algorithm>
#include <vector>

#include "vectors.h"

static const Index BLOCK = PANEL, KEYS = 96;  // Queries and keys at a time.
static const Index VECTORS = BLOCK / LANES;

// attention.py has the same fields.
struct Problem {
    const float *queries, *keys, *values;
    float *outputs, *normalizers;
    const Index* key_index;
    const int *query_offsets, *key_offsets;
    Index sequences, heads, sharing, key_size, value_size, window;
    float scale, softcap;
};

// Rows that are whole panels wide, and zero at first.
struct Matrix {
    Index width;
    std::vector<float> entries;
    Matrix(Index rows, Index columns) : width((columns + PANEL - 1) / PANEL * PANEL), entries(rows * width) {}
    float* operator[](Index row) { return entries.data() + row * width; }
    Floats get(Index row, Index part) { return load((*this)[row] + part * LANES, LANES); }
    void set(Index row, Index part, Floats values) { store((*this)[row] + part * LANES, values, LANES); }
};

// `outputs` is as wide as `right`. Entry (row, at) of the left side is left[row * row_stride + at * depth_stride].
static void product(float* outputs, bool adds, const float* left, Index row_stride, Index depth_stride, Matrix& right,
                    Index rows, Index depth) {
    for (Index column = 0; column < right.width; column += PANEL)
        for (Index row = 0; row < rows; row += TILE_ROWS) {
            Tile tile = {outputs + row * right.width + column, right.width, left + row * row_stride, row_stride,
                         depth_stride, right[0] + column, right.width, depth, adds};
            multiply<TILE_ROWS, TILE_VECTORS>(tile, rows - row);
        }
}

struct Task : Problem {
    Index head, first_token, rows, columns;
    const Index* places;
    std::vector<float> own_keys, own_values;
    Matrix block_queries, scores;
    // Of the block at hand: its queries, as heads of tokens; each one's own column; and the columns that any sees.
    Index count, query_of[BLOCK], start, end;
    int own[BLOCK];

    Task(const Problem& problem, Index number)
        : Problem(problem), head(number % heads), block_queries(key_size, BLOCK), scores(KEYS, BLOCK) {
        Index sequence = number / heads;
        first_token = query_offsets[sequence], rows = (query_offsets[sequence + 1] - first_token) * sharing;
        places = key_index + key_offsets[sequence], columns = key_offsets[sequence + 1] - key_offsets[sequence];
        own_keys = gathered(keys, key_size), own_values = gathered(values, value_size);
    }

    std::vector<float> gathered(const float* all, Index size) {
        std::vector<float> some(columns * size);
        for (Index at = 0; at < columns; at++)
            std::copy_n(all + (places[at] * heads + head) * size, size, &some[at * size]);
        return some;
    }

    void scatter(Matrix& some, float* all, Index size) {
        for (Index column = 0; column < columns; column++) EACH_VECTOR(at, size) {
            float* to = all + (places[column] * heads + head) * size + at;
            store(to, load(to, size - at) + load(some[column] + at, LANES), size - at);
        }
    }

    // Spare lanes repeat the last query.
    void begin_block(Index first) {
        count = std::min(BLOCK, rows - first);
        for (Index lane = 0; lane < BLOCK; lane++) {
            Index row = std::min(first + lane, rows - 1), token = row / sharing;
            query_of[lane] = ((first_token + token) * heads + head) * sharing + row % sharing;
            own[lane] = columns - rows / sharing + token;
            for (Index at = 0; at < key_size; at++)
                block_queries[at][lane] = queries[query_of[lane] * key_size + at] * scale;
        }
        start = window && own[0] >= window ? own[0] + 1 - window : 0, end = own[BLOCK - 1] + 1;
    }

    // Fills `scores` from this column on, and returns for how many keys.
    Index score(Index first) {
        Index some = std::min(KEYS, end - first);
        product(scores[0], false, &own_keys[first * key_size], key_size, 1, block_queries, some, key_size);
        if (softcap || window || first + some > own[0] + 1)
            for (Index key = 0; key < some; key++)
                for (Index part = 0; part < VECTORS; part++) {
                    Floats value = scores.get(key, part);
                    Ints back = read<Ints>(own + part * LANES, LANES) - (int)(first + key);
                    if (softcap) value = (2.f * sigmoid(value * (2 / softcap)) - 1.f) * softcap;
                    value = back < (int)(window ? window : columns) ? value : Floats{} + LOWEST;
                    scores.set(key, part, back >= 0 ? value : Floats{} + LOWEST);
                }
        return some;
    }

    void forward() {
        Matrix totals(value_size, BLOCK);
        for (Index first = 0; first < rows; first += BLOCK) {
            begin_block(first);
            Floats peaks[VECTORS], masses[VECTORS] = {};
            for (Floats& peak : peaks) peak = Floats{} + LOWEST;
            for (Index column = start; column < end; column += KEYS) {
                Index some = score(column);
                for (Index part = 0; part < VECTORS; part++) {
                    Floats peak = peaks[part], mass = {};
                    for (Index key = 0; key < some; key++) peak = larger(scores.get(key, part), peak);
                    for (Index key = 0; key < some; key++) {
                        Floats weight = exp(scores.get(key, part) - peak);
                        scores.set(key, part, weight), mass += weight;
                    }
                    Floats kept = exp(peaks[part] - peak);  // Nothing, of what a query met before any key that it sees.
                    peaks[part] = peak, masses[part] = masses[part] * kept + mass;
                    for (Index at = 0; column > start && at < value_size; at++)
                        totals.set(at, part, totals.get(at, part) * kept);
                }
                const float* seen = &own_values[column * value_size];
                product(totals[0], column > start, seen, 1, value_size, scores, value_size, some);
            }
            for (Index lane = 0; lane < count; lane++) {
                float mass = masses[lane / LANES][lane % LANES], share = 1 / mass;
                normalizers[query_of[lane]] = peaks[lane / LANES][lane % LANES] + __builtin_logf(mass);
                for (Index at = 0; at < value_size; at++)
                    outputs[query_of[lane] * value_size + at] = totals[at][lane] * share;
            }
        }
    }

    void backward(const float* grads, float* query_grads, Matrix& key_grads, Matrix& value_grads) {
        Matrix query_rows(BLOCK, key_size), grad_rows(BLOCK, value_size), block_grads(value_size, BLOCK);
        Matrix pulls(KEYS, BLOCK), totals(key_size, BLOCK), normalizer(1, BLOCK), mean_pull(1, BLOCK);
        for (Index first = 0; first < rows; first += BLOCK) {
            begin_block(first);
            for (Index lane = 0; lane < BLOCK; lane++) {
                Index query = query_of[lane];
                Floats along = {};
                EACH_VECTOR(at, key_size)
                    query_rows.set(lane, at / LANES, load(queries + query * key_size + at, key_size - at) * scale);
                EACH_VECTOR(at, value_size) {
                    Floats grad = load(grads + query * value_size + at, value_size - at);
                    grad_rows.set(lane, at / LANES, grad);
                    along += grad * load(outputs + query * value_size + at, value_size - at);
                }
                for (Index at = 0; at < value_size; at++) block_grads[at][lane] = grad_rows[lane][at];
                normalizer[0][lane] = normalizers[query], mean_pull[0][lane] = sum(along);
            }
            for (Index column = start; column < end; column += KEYS) {
                Index some = score(column);
                const float *seen_keys = &own_keys[column * key_size], *seen_values = &own_values[column * value_size];
                product(pulls[0], false, seen_values, value_size, 1, block_grads, some, value_size);
                for (Index key = 0; key < some; key++)
                    for (Index part = 0; part < VECTORS; part++) {
                        Floats value = scores.get(key, part), weight = exp(value - normalizer.get(0, part));
                        Floats pull = weight * (pulls.get(key, part) - mean_pull.get(0, part));
                        if (softcap) value = larger(value / softcap, Floats{} - 1.f), pull *= 1.f - value * value;
                        scores.set(key, part, weight), pulls.set(key, part, pull);
                    }
                product(value_grads[column], true, scores[0], BLOCK, 1, grad_rows, some, count);
                product(key_grads[column], true, pulls[0], BLOCK, 1, query_rows, some, count);
                product(totals[0], column > start, seen_keys, 1, key_size, pulls, key_size, some);
            }
            for (Index lane = 0; lane < count; lane++)
                for (Index at = 0; at < key_size; at++)
                    query_grads[query_of[lane] * key_size + at] = totals[at][lane] * scale;
        }
    }
};

extern "C" void attention(const Problem* problem) {
#pragma omp parallel for schedule(dynamic)
    for (Index number = 0; number < problem->sequences * problem->heads; number++) Task(*problem, number).forward();
}

// Sequences share keys. They add to those gradients in order, so no result depends on the number of threads.
extern "C" void attention_backward(const Problem* problem, const float* grads, float* query_grads, float* key_grads,
                                   float* value_grads) {
#pragma omp parallel for ordered schedule(dynamic)
    for (Index number = 0; number < problem->sequences * problem->heads; number++) {
        Task task(*problem, number);
        Matrix of_keys(task.columns, task.key_size), of_values(task.columns, task.value_size);
        task.backward(grads, query_grads, of_keys, of_values);
#pragma omp ordered
        task.scatter(of_keys, key_grads, task.key_size), task.scatter(of_values, value_grads, task.value_size);
    }
}
