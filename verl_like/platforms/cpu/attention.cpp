// Flash attention on the CPU: variable-length causal attention and its gradient, by online softmax.
// A task is one KV head of one sequence. The queries of its GQA group go through in blocks that lie across the SIMD
// lanes, so the softmax never reduces within a vector. Matmuls multiply `Stored` values and sum in float32.
// attention.py is the Python side.

#include <algorithm>
#include <vector>

#include "vectors.h"

static const Index BLOCK_Q = PANEL, BLOCK_K = 96;  // Queries and keys at a time.
static const Index VECTORS = BLOCK_Q / LANES;

// attention.py's `_AttentionParams` has the same layout. Both head_dims are multiples of PER_WORD.
struct AttentionParams {
    const Stored *queries, *keys, *values;
    Stored* outputs;
    float* lse;
    const Index* key_index;
    const int *cu_seqlens_q, *cu_seqlens_k;
    Index num_sequences, num_kv_heads, group_size, head_dim, v_head_dim, window;
    float scale, softcap;
};

// Rounds PER_WORD vectors into one vector of words.
INLINE Floats to_words(const Floats (&parts)[PER_WORD]) {
    if (PER_WORD == 1) return parts[0];
    return (Floats)(((Bits)parts[0] + 0x8000) >> 16 | ((Bits)parts[PER_WORD - 1] + 0x8000) & 0xffff0000);
}

// A zero-filled matrix of floats or words, padded to whole panels. `row_at(i)` is the address of a tensor's row i.
struct Matrix {
    Index width;
    std::vector<float> data;
    Matrix(Index rows, Index columns) : width(round_up(columns, PANEL)), data(round_up(rows, LANES) * width) {}
    float* operator[](Index row) { return data.data() + row * width; }
    Floats get(Index row, Index part) { return load((*this)[row] + part * LANES, LANES); }
    void set(Index row, Index part, Floats values) { store((*this)[row] + part * LANES, values, LANES); }

    // Reads rows as [count / PER_WORD, size], for a matmul that sums over them.
    template <class Rows> void read_rows(Rows row_at, Index count, Index size) {
        for (Index row = 0; row < count; row += PER_WORD) EACH_VECTOR(i, size) {
            Floats parts[PER_WORD];
            for (Index j = 0; j < PER_WORD; j++)
                parts[j] = row + j < count ? load(row_at(row + j) + i, size - i) : Floats{};
            set(row / PER_WORD, i / LANES, to_words(parts));
        }
    }

    // Reads BLOCK_Q rows as [size / PER_WORD, BLOCK_Q], for a matmul that sums along each.
    template <class Rows> void read_transposed(Rows row_at, Index size) {
        EACH_VECTOR(lane, BLOCK_Q) EACH_VECTOR(word, size / PER_WORD) {
            Floats square[LANES];
            for (int i = 0; i < LANES; i++)
                square[i] = load((const float*)row_at(lane + i) + word, size / PER_WORD - word);
            transpose(square);
            for (int i = 0; i < LANES; i++) set(word + i, lane / LANES, square[i]);
        }
    }

    // Writes the first `count` columns of [size, BLOCK_Q] floats as rows.
    template <class Rows> void write_transposed(Rows row_at, Index count, Index size) {
        EACH_VECTOR(lane, count) EACH_VECTOR(first, size) {
            Floats square[LANES];
            for (int i = 0; i < LANES; i++) square[i] = get(first + i, lane / LANES);
            transpose(square);
            for (int i = 0; i < LANES && lane + i < count; i++)
                store(row_at(lane + i) + first, square[i], size - first);
        }
    }
};

// outputs = left @ right, or += with `accumulates`. Word k of a row of left is at row * row_stride + k * depth_stride.
static void matmul(float* outputs, bool accumulates, const void* left, Index row_stride, Index depth_stride,
                   Matrix& right, Index rows, Index depth) {
    for (Index column = 0; column < right.width; column += PANEL)
        for (Index row = 0; row < rows; row += TILE_ROWS) {
            Tile tile = {outputs + row * right.width + column, right.width, (const float*)left + row * row_stride,
                         row_stride, depth_stride, right[0] + column, right.width, (depth + PER_WORD - 1) / PER_WORD,
                         accumulates};
            micro_kernel<TILE_ROWS, TILE_VECTORS, PER_WORD == 2>(tile, rows - row);
        }
}

struct Task : AttentionParams {
    Index kv_head, first_token, rows, columns;
    const Index* key_rows;
    std::vector<Stored> seq_keys;
    Matrix block_queries, scores;
    float pending_scale;  // What `scores` has yet to be multiplied by.
    // The current block: how many queries it has, each one's index among all (token, head) pairs, the columns that
    // any of them sees, widened to whole words, and each one's own column.
    Index count, query_of[BLOCK_Q], start, end;
    int diagonal[BLOCK_Q];

    // These give the rows of a tensor of all tokens: by this sequence's column, and by this block's lane.
    template <class Element> auto by_column(Element* all, Index size) {
        return [=](Index column) { return all + (key_rows[column] * num_kv_heads + kv_head) * size; };
    }
    template <class Element> auto by_lane(Element* all, Index size) {
        return [=](Index lane) { return all + query_of[lane] * size; };
    }

    Task(const AttentionParams& params, Index task_index)
        : AttentionParams(params), kv_head(task_index % num_kv_heads), block_queries(head_dim, BLOCK_Q),
          scores(BLOCK_K, BLOCK_Q) {
        Index sequence = task_index / num_kv_heads;
        first_token = cu_seqlens_q[sequence], rows = (cu_seqlens_q[sequence + 1] - first_token) * group_size;
        key_rows = key_index + cu_seqlens_k[sequence], columns = cu_seqlens_k[sequence + 1] - cu_seqlens_k[sequence];
        seq_keys = gather(keys, head_dim);
    }

    std::vector<Stored> gather(const Stored* all, Index size) {
        std::vector<Stored> local(round_up(columns, PER_WORD) * size);
        for (Index i = 0; i < columns; i++) std::copy_n(by_column(all, size)(i), size, &local[i * size]);
        return local;
    }

    void scatter_add(Matrix& local, float* all, Index size) {
        for (Index column = 0; column < columns; column++) EACH_VECTOR(i, size) {
            float* to = by_column(all, size)(column) + i;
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
        }
        block_queries.read_transposed(by_lane(queries, head_dim), head_dim);
        start = window && diagonal[0] >= window ? (diagonal[0] + 1 - window) / PER_WORD * PER_WORD : 0;
        end = round_up(diagonal[BLOCK_Q - 1] + 1, PER_WORD);
    }

    // Computes the masked scores of the keys from column `first` on, and returns how many keys those are.
    Index compute_scores(Index first) {
        Index num_keys = std::min(BLOCK_K, end - first);
        matmul(scores[0], false, &seq_keys[first * head_dim], head_dim / PER_WORD, 1, block_queries, num_keys,
               head_dim);
        bool needs_mask = softcap || window || first + num_keys > diagonal[0] + 1;
        pending_scale = needs_mask ? 1 : scale;
        for (Index key = 0; needs_mask && key < num_keys; key++)
            for (Index part = 0; part < VECTORS; part++) {
                Floats value = scores.get(key, part) * scale;
                Ints distance = read<Ints>(diagonal + part * LANES, LANES) - (int)(first + key);
                if (softcap) value = (2.f * sigmoid(value * (2 / softcap)) - 1.f) * softcap;
                value = distance < (int)(window ? window : columns) ? value : Floats{} + LOWEST;
                scores.set(key, part, distance >= 0 ? value : Floats{} + LOWEST);
            }
        return num_keys;
    }

    Floats score(Index key, Index part) { return scores.get(key, part) * pending_scale; }

    void forward() {
        Matrix seq_values(columns / PER_WORD + 1, v_head_dim), acc(v_head_dim, BLOCK_Q);
        seq_values.read_rows(by_column(values, v_head_dim), columns, v_head_dim);
        for (Index first = 0; first < rows; first += BLOCK_Q) {
            begin_block(first);
            Floats running_max[VECTORS], sum_exp[VECTORS] = {};
            for (Floats& initial : running_max) initial = Floats{} + LOWEST;
            for (Index column = start; column < end; column += BLOCK_K) {
                Index num_keys = compute_scores(column);
                for (Index part = 0; part < VECTORS; part++) {
                    Floats new_max = running_max[part], block_sum = {}, probs[PER_WORD];
                    for (Index key = 0; key < num_keys; key++) new_max = maximum(score(key, part), new_max);
                    for (Index key = 0; key < num_keys; key += PER_WORD) {
#pragma GCC unroll 2
                        for (Index j = 0; j < PER_WORD; j++)
                            block_sum += probs[j] = exp(score(key + j, part) - new_max);
                        scores.set(key / PER_WORD, part, to_words(probs));
                    }
                    Floats rescale = exp(running_max[part] - new_max);  // Zero at a query's first visible key.
                    running_max[part] = new_max, sum_exp[part] = sum_exp[part] * rescale + block_sum;
                    for (Index i = 0; column > start && i < v_head_dim; i++)
                        acc.set(i, part, acc.get(i, part) * rescale);
                }
                matmul(acc[0], column > start, seq_values[column / PER_WORD], 1, seq_values.width, scores, v_head_dim,
                       num_keys);
            }
            for (Index part = 0; part < VECTORS; part++) {
                Floats inv_sum = 1.f / sum_exp[part];
                for (Index i = 0; i < v_head_dim; i++) acc.set(i, part, acc.get(i, part) * inv_sum);
            }
            acc.write_transposed(by_lane(outputs, v_head_dim), count, v_head_dim);
            for (Index lane = 0; lane < count; lane++) {
                Index part = lane / LANES;
                lse[query_of[lane]] = running_max[part][lane % LANES] + __builtin_logf(sum_exp[part][lane % LANES]);
            }
        }
    }

    void backward(const Stored* grads, Stored* query_grads, Matrix& key_grads, Matrix& value_grads) {
        std::vector<Stored> seq_values = gather(values, v_head_dim);
        Matrix key_words(columns / PER_WORD + 1, head_dim);
        key_words.read_rows(by_column(keys, head_dim), columns, head_dim);
        Matrix query_rows(BLOCK_Q, head_dim), grad_rows(BLOCK_Q, v_head_dim), block_grads(v_head_dim, BLOCK_Q);
        Matrix score_grads(BLOCK_K, BLOCK_Q), acc(head_dim, BLOCK_Q), block_lse(1, BLOCK_Q), delta(1, BLOCK_Q);
        // With words along the queries, for the matmuls that sum over those.
        Stored prob_rows[BLOCK_K][BLOCK_Q], score_grad_rows[BLOCK_K][BLOCK_Q];
        auto grad_at = by_lane(grads, v_head_dim);
        auto output_at = by_lane(outputs, v_head_dim);
        for (Index first = 0; first < rows; first += BLOCK_Q) {
            begin_block(first);
            query_rows.read_rows(by_lane(queries, head_dim), count, head_dim);
            grad_rows.read_rows(grad_at, count, v_head_dim);
            block_grads.read_transposed(grad_at, v_head_dim);
            for (Index lane = 0; lane < BLOCK_Q; lane++) {
                Floats dots = {};
                EACH_VECTOR(i, v_head_dim)
                    dots += load(grad_at(lane) + i, v_head_dim - i) * load(output_at(lane) + i, v_head_dim - i);
                block_lse[0][lane] = lse[query_of[lane]], delta[0][lane] = reduce_sum(dots);
            }
            for (Index column = start; column < end; column += BLOCK_K) {
                Index num_keys = compute_scores(column);
                matmul(score_grads[0], false, &seq_values[column * v_head_dim], v_head_dim / PER_WORD, 1, block_grads,
                       num_keys, v_head_dim);
                for (Index part = 0; part < VECTORS; part++) {
                    Floats part_lse = block_lse.get(0, part), part_delta = delta.get(0, part), grad[PER_WORD];
                    for (Index key = 0; key < num_keys; key += PER_WORD) {
#pragma GCC unroll 2
                        for (Index j = 0; j < PER_WORD; j++) {
                            Floats value = score(key + j, part), prob = exp(value - part_lse);
                            grad[j] = prob * (score_grads.get(key + j, part) - part_delta) * scale;
                            if (softcap) {
                                value = maximum(value / softcap, Floats{} - 1.f);
                                grad[j] *= 1.f - value * value;
                            }
                            store(&prob_rows[key + j][part * LANES], prob, LANES);
                            store(&score_grad_rows[key + j][part * LANES], grad[j], LANES);
                        }
                        score_grads.set(key / PER_WORD, part, to_words(grad));
                    }
                }
                matmul(value_grads[column], true, prob_rows, BLOCK_Q / PER_WORD, 1, grad_rows, num_keys, count);
                matmul(key_grads[column], true, score_grad_rows, BLOCK_Q / PER_WORD, 1, query_rows, num_keys, count);
                matmul(acc[0], column > start, key_words[column / PER_WORD], 1, key_words.width, score_grads, head_dim,
                       num_keys);
            }
            acc.write_transposed(by_lane(query_grads, head_dim), count, head_dim);
        }
    }
};

extern "C" void attention(const AttentionParams* params) {
#pragma omp parallel for schedule(dynamic)
    for (Index task_index = 0; task_index < params->num_sequences * params->num_kv_heads; task_index++)
        Task(*params, task_index).forward();
}

// Sequences share keys. They add to the shared gradients in order, so no result depends on the number of threads.
extern "C" void attention_backward(const AttentionParams* params, const Stored* grads, Stored* query_grads,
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
