// Flash attention on the CPU: variable-length causal attention in float32, and its gradient, by online softmax.
// A task is one KV head of one sequence. The queries of its GQA group go through in blocks that lie across the SIMD
// lanes, so the softmax never reduces within a vector. attention.py is the Python side.

#include <algorithm>
#include <vector>

#include "vectors.h"

static const Index BLOCK_Q = PANEL, BLOCK_K = 96;  // Queries and keys at a time.
static const Index VECTORS = BLOCK_Q / LANES;

// attention.py's `_AttentionParams` has the same layout.
struct AttentionParams {
    const float *queries, *keys, *values;
    float *outputs, *lse;
    const Index* key_index;
    const int *cu_seqlens_q, *cu_seqlens_k;
    Index num_sequences, num_kv_heads, group_size, head_dim, v_head_dim, window;
    float scale, softcap;
};

// A zero-filled matrix whose rows are padded to whole panels.
struct Matrix {
    Index width;
    std::vector<float> data;
    Matrix(Index rows, Index columns) : width((columns + PANEL - 1) / PANEL * PANEL), data(rows * width) {}
    float* operator[](Index row) { return data.data() + row * width; }
    Floats get(Index row, Index part) { return load((*this)[row] + part * LANES, LANES); }
    void set(Index row, Index part, Floats values) { store((*this)[row] + part * LANES, values, LANES); }
};

// outputs = left @ right, or += with `accumulates`. left(row, k) is left[row * row_stride + k * depth_stride].
static void matmul(float* outputs, bool accumulates, const float* left, Index row_stride, Index depth_stride,
                   Matrix& right, Index rows, Index depth) {
    for (Index column = 0; column < right.width; column += PANEL)
        for (Index row = 0; row < rows; row += TILE_ROWS) {
            Tile tile = {outputs + row * right.width + column, right.width, left + row * row_stride, row_stride,
                         depth_stride, right[0] + column, right.width, depth, accumulates};
            micro_kernel<TILE_ROWS, TILE_VECTORS>(tile, rows - row);
        }
}

struct Task : AttentionParams {
    Index kv_head, first_token, rows, columns;
    const Index* key_rows;
    std::vector<float> seq_keys, seq_values;
    Matrix block_queries, scores;
    // The current block: how many queries it has, each one's index among all (token, head) pairs, the columns that
    // any of them sees, and each one's own column.
    Index count, query_of[BLOCK_Q], start, end;
    int diagonal[BLOCK_Q];

    Task(const AttentionParams& params, Index task_index)
        : AttentionParams(params), kv_head(task_index % num_kv_heads), block_queries(head_dim, BLOCK_Q),
          scores(BLOCK_K, BLOCK_Q) {
        Index sequence = task_index / num_kv_heads;
        first_token = cu_seqlens_q[sequence], rows = (cu_seqlens_q[sequence + 1] - first_token) * group_size;
        key_rows = key_index + cu_seqlens_k[sequence], columns = cu_seqlens_k[sequence + 1] - cu_seqlens_k[sequence];
        seq_keys = gather(keys, head_dim), seq_values = gather(values, v_head_dim);
    }

    std::vector<float> gather(const float* all, Index size) {
        std::vector<float> local(columns * size);
        for (Index i = 0; i < columns; i++)
            std::copy_n(all + (key_rows[i] * num_kv_heads + kv_head) * size, size, &local[i * size]);
        return local;
    }

    void scatter_add(Matrix& local, float* all, Index size) {
        for (Index column = 0; column < columns; column++) EACH_VECTOR(i, size) {
            float* to = all + (key_rows[column] * num_kv_heads + kv_head) * size + i;
            store(to, load(to, size - i) + load(local[column] + i, LANES), size - i);
        }
    }

    // Spare lanes repeat the last query.
    void begin_block(Index first) {
        count = std::min(BLOCK_Q, rows - first);
        for (Index lane = 0; lane < BLOCK_Q; lane++) {
            Index row = std::min(first + lane, rows - 1), token = row / group_size;
            query_of[lane] = ((first_token + token) * num_kv_heads + kv_head) * group_size + row % group_size;
            diagonal[lane] = columns - rows / group_size + token;
            for (Index i = 0; i < head_dim; i++)
                block_queries[i][lane] = queries[query_of[lane] * head_dim + i] * scale;
        }
        start = window && diagonal[0] >= window ? diagonal[0] + 1 - window : 0, end = diagonal[BLOCK_Q - 1] + 1;
    }

    // Computes the masked `scores` of the keys from column `first` on, and returns how many keys those are.
    Index compute_scores(Index first) {
        Index num_keys = std::min(BLOCK_K, end - first);
        matmul(scores[0], false, &seq_keys[first * head_dim], head_dim, 1, block_queries, num_keys, head_dim);
        if (softcap || window || first + num_keys > diagonal[0] + 1)
            for (Index key = 0; key < num_keys; key++)
                for (Index part = 0; part < VECTORS; part++) {
                    Floats value = scores.get(key, part);
                    Ints distance = read<Ints>(diagonal + part * LANES, LANES) - (int)(first + key);
                    if (softcap) value = (2.f * sigmoid(value * (2 / softcap)) - 1.f) * softcap;
                    value = distance < (int)(window ? window : columns) ? value : Floats{} + LOWEST;
                    scores.set(key, part, distance >= 0 ? value : Floats{} + LOWEST);
                }
        return num_keys;
    }

    void forward() {
        Matrix acc(v_head_dim, BLOCK_Q);
        for (Index first = 0; first < rows; first += BLOCK_Q) {
            begin_block(first);
            Floats running_max[VECTORS], sum_exp[VECTORS] = {};
            for (Floats& initial : running_max) initial = Floats{} + LOWEST;
            for (Index column = start; column < end; column += BLOCK_K) {
                Index num_keys = compute_scores(column);
                for (Index part = 0; part < VECTORS; part++) {
                    Floats new_max = running_max[part], block_sum = {};
                    for (Index key = 0; key < num_keys; key++) new_max = maximum(scores.get(key, part), new_max);
                    for (Index key = 0; key < num_keys; key++) {
                        Floats prob = exp(scores.get(key, part) - new_max);
                        scores.set(key, part, prob), block_sum += prob;
                    }
                    Floats rescale = exp(running_max[part] - new_max);  // Zero at a query's first visible key.
                    running_max[part] = new_max, sum_exp[part] = sum_exp[part] * rescale + block_sum;
                    for (Index i = 0; column > start && i < v_head_dim; i++)
                        acc.set(i, part, acc.get(i, part) * rescale);
                }
                const float* block_values = &seq_values[column * v_head_dim];
                matmul(acc[0], column > start, block_values, 1, v_head_dim, scores, v_head_dim, num_keys);
            }
            for (Index lane = 0; lane < count; lane++) {
                float total = sum_exp[lane / LANES][lane % LANES], inv_sum = 1 / total;
                lse[query_of[lane]] = running_max[lane / LANES][lane % LANES] + __builtin_logf(total);
                for (Index i = 0; i < v_head_dim; i++)
                    outputs[query_of[lane] * v_head_dim + i] = acc[i][lane] * inv_sum;
            }
        }
    }

    void backward(const float* grads, float* query_grads, Matrix& key_grads, Matrix& value_grads) {
        Matrix query_rows(BLOCK_Q, head_dim), grad_rows(BLOCK_Q, v_head_dim), block_grads(v_head_dim, BLOCK_Q);
        Matrix score_grads(BLOCK_K, BLOCK_Q), acc(head_dim, BLOCK_Q), block_lse(1, BLOCK_Q), delta(1, BLOCK_Q);
        for (Index first = 0; first < rows; first += BLOCK_Q) {
            begin_block(first);
            for (Index lane = 0; lane < BLOCK_Q; lane++) {
                Index query = query_of[lane];
                Floats dots = {};
                EACH_VECTOR(i, head_dim)
                    query_rows.set(lane, i / LANES, load(queries + query * head_dim + i, head_dim - i) * scale);
                EACH_VECTOR(i, v_head_dim) {
                    Floats grad = load(grads + query * v_head_dim + i, v_head_dim - i);
                    grad_rows.set(lane, i / LANES, grad);
                    dots += grad * load(outputs + query * v_head_dim + i, v_head_dim - i);
                }
                for (Index i = 0; i < v_head_dim; i++) block_grads[i][lane] = grad_rows[lane][i];
                block_lse[0][lane] = lse[query], delta[0][lane] = reduce_sum(dots);
            }
            for (Index column = start; column < end; column += BLOCK_K) {
                Index num_keys = compute_scores(column);
                const float* block_keys = &seq_keys[column * head_dim];
                const float* block_values = &seq_values[column * v_head_dim];
                matmul(score_grads[0], false, block_values, v_head_dim, 1, block_grads, num_keys, v_head_dim);
                for (Index key = 0; key < num_keys; key++)
                    for (Index part = 0; part < VECTORS; part++) {
                        Floats value = scores.get(key, part), prob = exp(value - block_lse.get(0, part));
                        Floats score_grad = prob * (score_grads.get(key, part) - delta.get(0, part));
                        if (softcap) {
                            value = maximum(value / softcap, Floats{} - 1.f);
                            score_grad *= 1.f - value * value;
                        }
                        scores.set(key, part, prob), score_grads.set(key, part, score_grad);
                    }
                matmul(value_grads[column], true, scores[0], BLOCK_Q, 1, grad_rows, num_keys, count);
                matmul(key_grads[column], true, score_grads[0], BLOCK_Q, 1, query_rows, num_keys, count);
                matmul(acc[0], column > start, block_keys, 1, head_dim, score_grads, head_dim, num_keys);
            }
            for (Index lane = 0; lane < count; lane++)
                for (Index i = 0; i < head_dim; i++)
                    query_grads[query_of[lane] * head_dim + i] = acc[i][lane] * scale;
        }
    }
};

extern "C" void attention(const AttentionParams* params) {
#pragma omp parallel for schedule(dynamic)
    for (Index task_index = 0; task_index < params->num_sequences * params->num_kv_heads; task_index++)
        Task(*params, task_index).forward();
}

// Sequences share keys. They add to the shared gradients in order, so no result depends on the number of threads.
extern "C" void attention_backward(const AttentionParams* params, const float* grads, float* query_grads,
                                   float* key_grads, float* value_grads) {
#pragma omp parallel for ordered schedule(dynamic)
    for (Index task_index = 0; task_index < params->num_sequences * params->num_kv_heads; task_index++) {
        Task task(*params, task_index);
        Matrix local_key_grads(task.columns, task.head_dim), local_value_grads(task.columns, task.v_head_dim);
        task.backward(grads, query_grads, local_key_grads, local_value_grads);
#pragma omp ordered
        {
            task.scatter_add(local_key_grads, key_grads, task.head_dim);
            task.scatter_add(local_value_grads, value_grads, task.v_head_dim);
        }
    }
}
