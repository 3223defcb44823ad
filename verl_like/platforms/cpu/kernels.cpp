// Fused CPU kernels: RMSNorm, SwiGLU, RoPE, causal softmax, the LM head's passes over its logits, and paged attention.
// Each makes one pass over memory where torch makes several. kernels.py is their Python side.
// No result depends on the number of threads.

#include "vectors.h"

INLINE float inverse_rms(const Stored* row, Index width, float eps) {
    Floats squares = {};
    EACH_VECTOR(i, width) squares += load(row + i, width - i) * load(row + i, width - i);
    return 1 / __builtin_sqrtf(reduce_sum(squares) / width + eps);
}

// In each loop, `n` is the number of elements that the row still has.
extern "C" {

void rms_norm(Stored* outputs, const Stored* inputs, Index stride, const Stored* weight, Index rows, Index width,
              float eps) {
#pragma omp parallel for if (rows * width > MIN_PARALLEL_ELEMENTS)
    for (Index row = 0; row < rows; row++) {
        const Stored* x = inputs + row * stride;
        float scale = inverse_rms(x, width, eps);
        EACH_VECTOR(i, width) {
            Index n = width - i;
            store(outputs + row * width + i, load(x + i, n) * scale * load(weight + i, n), n);
        }
    }
}

// Each `chunk` rows add their part of the weight's gradient to their own row of `weight_grads`.
void rms_norm_backward(Stored* input_grads, float* weight_grads, const Stored* grads, const Stored* inputs,
                       Index stride, const Stored* weight, Index rows, Index width, Index chunk, float eps) {
#pragma omp parallel for if (rows * width > MIN_PARALLEL_ELEMENTS)
    for (Index first = 0; first < rows; first += chunk)
        for (Index row = first; row < first + chunk && row < rows; row++) {
            const Stored *x = inputs + row * stride, *grad = grads + row * width;
            float scale = inverse_rms(x, width, eps), *part = weight_grads + first / chunk * width;
            Floats dots = {};
            EACH_VECTOR(i, width) {
                Index n = width - i;
                Floats term = load(grad + i, n) * load(x + i, n) * scale;
                store(part + i, load(part + i, n) + term, n);
                dots += term * load(weight + i, n);
            }
            float projection = reduce_sum(dots) / width * scale;
            EACH_VECTOR(i, width) {
                Index n = width - i;
                Floats grad_normed = load(grad + i, n) * load(weight + i, n);
                store(input_grads + row * width + i, (grad_normed - load(x + i, n) * projection) * scale, n);
            }
        }
}

void swiglu(Stored* outputs, const Stored* gates, Index gate_stride, const Stored* ups, Index up_stride,
            Index rows, Index width) {
#pragma omp parallel for if (rows * width > MIN_PARALLEL_ELEMENTS)
    for (Index row = 0; row < rows; row++) EACH_VECTOR(i, width) {
        Index n = width - i;
        Floats gate = load(gates + row * gate_stride + i, n), up = load(ups + row * up_stride + i, n);
        store(outputs + row * width + i, gate * sigmoid(gate) * up, n);
    }
}

void swiglu_backward(Stored* gate_grads, Stored* up_grads, const Stored* grads, const Stored* gates,
                     Index gate_stride, const Stored* ups, Index up_stride, Index rows, Index width) {
#pragma omp parallel for if (rows * width > MIN_PARALLEL_ELEMENTS)
    for (Index row = 0; row < rows; row++) EACH_VECTOR(i, width) {
        Index n = width - i, offset = row * width + i;
        Floats gate = load(gates + row * gate_stride + i, n), up = load(ups + row * up_stride + i, n);
        Floats sigmoids = sigmoid(gate), grad = load(grads + offset, n) * sigmoids;
        store(gate_grads + offset, grad * up * (1.f + gate * (1.f - sigmoids)), n);
        store(up_grads + offset, grad * gate, n);
    }
}

// A `direction` of -1 is the opposite rotation, which gives the gradient.
void rope(Stored* outputs, const Stored* inputs, Index stride, const Stored* cosines, const Stored* sines,
          Index num_tokens, Index num_heads, Index head_dim, float direction) {
    Index half = head_dim / 2;
#pragma omp parallel for if (num_tokens * num_heads * head_dim > MIN_PARALLEL_ELEMENTS)
    for (Index token = 0; token < num_tokens; token++) EACH_VECTOR(i, half) {
        Index n = half - i;
        Floats cos = load(cosines + token * head_dim + i, n), sin = load(sines + token * head_dim + i, n) * direction;
        for (Index head = 0; head < num_heads; head++) {
            const Stored* from = inputs + token * stride + head * head_dim + i;
            Stored* to = outputs + (token * num_heads + head) * head_dim + i;
            Floats first = load(from, n), second = load(from + half, n);
            store(to, first * cos - second * sin, n);
            store(to + half, second * cos + first * sin, n);
        }
    }
}

void accumulate(float* total, const Stored* addend, Index count) {
#pragma omp parallel for if (count > MIN_PARALLEL_ELEMENTS)
    EACH_VECTOR(i, count) store(total + i, load(total + i, count - i) + load(addend + i, count - i), count - i);
}

// Row r sees the columns up to diagonal[r / group_size % num_queries], and at most `window` of them unless that is 0.
void causal_softmax(Stored* outputs, const Stored* scores, const Index* diagonal, Index num_queries, Index group_size,
                    Index window, Index rows, Index width) {
#pragma omp parallel for if (rows * width > MIN_PARALLEL_ELEMENTS)
    for (Index row = 0; row < rows; row++) {
        Index end = diagonal[row / group_size % num_queries] + 1, start = window && end > window ? end - window : 0;
        end = end < width ? end : width;
        const Stored* x = scores + row * width;
        Floats maxima = Floats{} + LOWEST, sum_exp = {}, exps[width / LANES + 1];
        EACH_VECTOR(i, end) {
            Ints column = LANE + (int)i;
            auto is_visible = (column >= (int)start) & (column < (int)end);
            exps[i / LANES] = is_visible ? load(x + i, width - i) : Floats{} + LOWEST;
            maxima = maximum(exps[i / LANES], maxima);
        }
        float row_max = reduce_max(maxima);
        EACH_VECTOR(i, end) sum_exp += exps[i / LANES] = exp(exps[i / LANES] - row_max);
        float inv_sum = 1 / reduce_sum(sum_exp);
        EACH_VECTOR(i, width)
            store(outputs + row * width + i, i < end ? exps[i / LANES] * inv_sum : Floats{}, width - i);
    }
}

// Each row's max, sum-exp and weighted sum-exp, for the online log-sum-exp.
void logsumexp_stats(float* stats, const Stored* logits, const float* inv_temperature, Index rows, Index width) {
#pragma omp parallel for if (rows * width > MIN_PARALLEL_ELEMENTS)
    for (Index row = 0; row < rows; row++) {
        const Stored* x = logits + row * width;
        Floats maxima = Floats{} + LOWEST, sum_exp = {}, weighted_sum_exp = {};
        EACH_VECTOR(i, width) maxima = maximum(mask_tail(load(x + i, width - i), width - i, LOWEST), maxima);
        float row_max = reduce_max(maxima) * inv_temperature[row];
        EACH_VECTOR(i, width) {
            Floats shifted = mask_tail(load(x + i, width - i) * inv_temperature[row] - row_max, width - i, LOWEST);
            sum_exp += exp(shifted);
            weighted_sum_exp += exp(shifted) * shifted;
        }
        stats[row] = row_max;
        stats[rows + row] = reduce_sum(sum_exp);
        stats[2 * rows + row] = reduce_sum(weighted_sum_exp);
    }
}

// One row of `token_stats`.
struct TokenStats {
    float inv_temperature, lse, entropy, grad_log_prob, grad_entropy;
};

void logit_gradient(Stored* grads, const Stored* logits, const TokenStats* token_stats, const Index* targets,
                    Index rows, Index width) {
#pragma omp parallel for if (rows * width > MIN_PARALLEL_ELEMENTS)
    for (Index row = 0; row < rows; row++) {
        TokenStats stats = token_stats[row];
        EACH_VECTOR(i, width) {
            Floats log_probs = load(logits + row * width + i, width - i) * stats.inv_temperature - stats.lse;
            Floats at_target = LANE == (int)(targets[row] - i) ? Floats{} + stats.grad_log_prob : Floats{};
            Floats coefficient = stats.grad_log_prob + stats.grad_entropy * (log_probs + stats.entropy);
            store(grads + row * width + i, at_target - exp(log_probs) * coefficient, width - i);
        }
    }
}
}

static const Index BLOCK_SIZE = 16;  // As in kernels.py. A multiple of LANES.

// What one token sees of the paged KV cache, in one KV head: the positions from `start` to `end` of these blocks.
struct KVContext {
    const Stored *keys, *values;
    const int* blocks;
    Index start, end;
    Index slot(Index position) const { return blocks[position / BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE; }
};

// Lane i of the result is the sum of rows[i]. Halving them all together takes far fewer shuffles than `reduce_sum`.
INLINE Floats reduce_rows(Floats* rows) {
#pragma GCC unroll 4
    for (int count = LANES / 2; count; count /= 2)
#pragma GCC unroll 8
        for (int i = 0; i < count; i++)
            rows[i] = __builtin_shuffle(rows[2 * i], rows[2 * i + 1], LANE * 2) +
                       __builtin_shuffle(rows[2 * i], rows[2 * i + 1], LANE * 2 + 1);
    return rows[0];
}

// A dot product that is still to be summed over the lanes.
INLINE Floats dot(const Stored* x, const Stored* y, Index size) {
    Floats total = {};
    Index i = 0;
#if defined(BF16) && defined(__AVX512BF16__)
#pragma GCC unroll 4
    for (; i + 32 <= size; i += 32)
        total = _mm512_dpbf16_ps(total, (__m512bh)_mm512_loadu_si512(x + i),
                                 (__m512bh)_mm512_loadu_si512(y + i));
#endif
#pragma GCC unroll 4
    for (; i < size; i += LANES) total += load(x + i, size - i) * load(y + i, size - i);
    return total;
}

// Attends one query head to its KV context. HEAD_DIM is a common head_dim, so that the loops unroll, or else 0.
template <Index HEAD_DIM>
static void attend(Stored* output, const Stored* query, const KVContext& kv, Index head_dim, Index v_head_dim,
                   float scale, float softcap, float* probs) {
    if (HEAD_DIM) head_dim = v_head_dim = HEAD_DIM;
    Floats maxima = Floats{} + LOWEST, sum_exp = {};
    Index aligned = kv.start / LANES * LANES;
    for (Index first = aligned; first < kv.end; first += LANES) {
        const Stored* keys = kv.keys + kv.slot(first) * head_dim;
        Floats dots[LANES];
#pragma GCC unroll 16
        for (Index key = 0; key < LANES; key++)
            dots[key] = dot(query, keys + (first + key < kv.end ? key : 0) * head_dim, head_dim);
        Floats scores = reduce_rows(dots) * scale;
        if (softcap) scores = (2.f * sigmoid(scores * (2 / softcap)) - 1.f) * softcap;
        scores = LANE < (int)(kv.start - first) ? Floats{} + LOWEST : scores;
        store(probs + first, scores, LANES);
        maxima = maximum(scores, maxima);
    }
    float row_max = reduce_max(maxima);
    for (Index i = aligned; i < kv.end; i += LANES) {
        Floats exps = mask_tail(exp(load(probs + i, LANES) - row_max), kv.end - i, 0);
        store(probs + i, exps, LANES);
        sum_exp += exps;
    }
    float inv_sum = 1 / reduce_sum(sum_exp);
#pragma GCC unroll 2
    for (Index start = 0; start < v_head_dim; start += 4 * LANES) {
        Floats acc[4] = {};
        for (Index key = kv.start, stop; key < kv.end;) {
            const Stored* value = kv.values + kv.slot(key) * v_head_dim;
            stop = (key / BLOCK_SIZE + 1) * BLOCK_SIZE, stop = stop < kv.end ? stop : kv.end;
            for (; key < stop; key++, value += v_head_dim)
#pragma GCC unroll 4
                for (Index part = 0; part < 4; part++)
                    if (Index i = start + part * LANES; i < v_head_dim)
                        acc[part] += probs[key] * load(value + i, v_head_dim - i);
        }
#pragma GCC unroll 4
        for (Index part = 0; part < 4; part++)
            if (Index i = start + part * LANES; i < v_head_dim)
                store(output + i, acc[part] * inv_sum, v_head_dim - i);
    }
}

// KV head by KV head, so that a prompt's samples find its keys and values in the CPU's cache.
extern "C" void paged_attention(Stored* outputs, const Stored* queries, const Stored* keys, const Stored* values,
                                const int* block_tables, const Index* seq_indices, const Index* context_lens,
                                Index num_slots, Index max_blocks, Index num_tokens, Index num_kv_heads,
                                Index group_size, Index head_dim, Index v_head_dim, Index window, float scale,
                                float softcap) {
#pragma omp parallel
    {
        float probs[max_blocks * BLOCK_SIZE];
#pragma omp for collapse(2) schedule(static)
        for (Index head = 0; head < num_kv_heads; head++)
            for (Index token = 0; token < num_tokens; token++) {
                Index length = context_lens[token];
                KVContext kv = {keys + head * num_slots * head_dim, values + head * num_slots * v_head_dim,
                                block_tables + seq_indices[token] * max_blocks,
                                window && length > window ? length - window : 0, length};
                for (Index i = (token * num_kv_heads + head) * group_size, end = i + group_size; i < end; i++) {
                    auto kernel = head_dim != v_head_dim ? attend<0>
                               : head_dim == 64       ? attend<64>
                               : head_dim == 128      ? attend<128>
                                                      : attend<0>;
                    kernel(outputs + i * v_head_dim, queries + i * head_dim, kv, head_dim, v_head_dim, scale,
                        softcap, probs);
                }
            }
    }
}
