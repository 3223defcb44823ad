// Each of these makes one pass over memory where torch makes several. kernels.py has their Python side.
// No result depends on the number of threads.

#include "vectors.h"

INLINE float inverse_rms(const Stored* row, Index width, float eps) {
    Floats squares = {};
    EACH_VECTOR(at, width) squares += load(row + at, width - at) * load(row + at, width - at);
    return 1 / __builtin_sqrtf(sum(squares) / width + eps);
}

extern "C" {

void rms_norm(Stored* outputs, const Stored* inputs, Index stride, const Stored* weight, Index rows, Index width,
              float eps) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (Index row = 0; row < rows; row++) {
        const Stored* x = inputs + row * stride;
        float scale = inverse_rms(x, width, eps);
        EACH_VECTOR(at, width) {
            Index left = width - at;
            store(outputs + row * width + at, load(x + at, left) * scale * load(weight + at, left), left);
        }
    }
}

// Each run of `run` rows adds its part of the weight's gradient to a row of its own.
void rms_norm_backward(Stored* input_grads, float* weight_grads, const Stored* grads, const Stored* inputs,
                       Index stride, const Stored* weight, Index rows, Index width, Index run, float eps) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (Index first = 0; first < rows; first += run)
        for (Index row = first; row < first + run && row < rows; row++) {
            const Stored *x = inputs + row * stride, *grad = grads + row * width;
            float scale = inverse_rms(x, width, eps), *part = weight_grads + first / run * width;
            Floats along = {};
            EACH_VECTOR(at, width) {
                Index left = width - at;
                Floats product = load(grad + at, left) * load(x + at, left) * scale;
                store(part + at, load(part + at, left) + product, left);
                along += product * load(weight + at, left);
            }
            float shared = sum(along) / width * scale;
            EACH_VECTOR(at, width) {
                Index left = width - at;
                Floats own = load(grad + at, left) * load(weight + at, left);
                store(input_grads + row * width + at, (own - load(x + at, left) * shared) * scale, left);
            }
        }
}

void gated_silu(Stored* outputs, const Stored* gates, Index gate_stride, const Stored* ups, Index up_stride,
                Index rows, Index width) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (Index row = 0; row < rows; row++) EACH_VECTOR(at, width) {
        Index left = width - at;
        Floats gate = load(gates + row * gate_stride + at, left), up = load(ups + row * up_stride + at, left);
        store(outputs + row * width + at, gate * sigmoid(gate) * up, left);
    }
}

void gated_silu_backward(Stored* gate_grads, Stored* up_grads, const Stored* grads, const Stored* gates,
                         Index gate_stride, const Stored* ups, Index up_stride, Index rows, Index width) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (Index row = 0; row < rows; row++) EACH_VECTOR(at, width) {
        Index left = width - at, place = row * width + at;
        Floats gate = load(gates + row * gate_stride + at, left), up = load(ups + row * up_stride + at, left);
        Floats open = sigmoid(gate), grad = load(grads + place, left) * open;
        store(gate_grads + place, grad * up * (1.f + gate * (1.f - open)), left);
        store(up_grads + place, grad * gate, left);
    }
}

// A `direction` of -1 turns back, which is the gradient.
void rotate(Stored* outputs, const Stored* inputs, Index stride, const Stored* cosines, const Stored* sines,
            Index tokens, Index heads, Index size, float direction) {
    Index half = size / 2;
#pragma omp parallel for if (tokens * heads * size > WORTH_THREADS)
    for (Index token = 0; token < tokens; token++) EACH_VECTOR(at, half) {
        Index left = half - at;
        Floats cos = load(cosines + token * size + at, left), sin = load(sines + token * size + at, left) * direction;
        for (Index head = 0; head < heads; head++) {
            const Stored* from = inputs + token * stride + head * size + at;
            Stored* to = outputs + (token * heads + head) * size + at;
            Floats first = load(from, left), second = load(from + half, left);
            store(to, first * cos - second * sin, left);
            store(to + half, second * cos + first * sin, left);
        }
    }
}

void accumulate(float* total, const Stored* more, Index count) {
#pragma omp parallel for if (count > WORTH_THREADS)
    EACH_VECTOR(at, count) store(total + at, load(total + at, count - at) + load(more + at, count - at), count - at);
}

// Row r sees the columns up to last[r / sharing % lasts], and `window` of them at most.
void causal_softmax(Stored* outputs, const Stored* scores, const Index* last, Index lasts, Index sharing, Index window,
                    Index rows, Index width) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (Index row = 0; row < rows; row++) {
        Index end = last[row / sharing % lasts] + 1, start = window && end > window ? end - window : 0;
        end = end < width ? end : width;
        const Stored* own = scores + row * width;
        Floats peaks = Floats{} + LOWEST, masses = {}, kept[width / LANES + 1];
        EACH_VECTOR(at, end) {
            Ints column = LANE + (int)at;
            auto is_seen = (column >= (int)start) & (column < (int)end);
            kept[at / LANES] = is_seen ? load(own + at, width - at) : Floats{} + LOWEST;
            peaks = larger(kept[at / LANES], peaks);
        }
        float peak = highest(peaks);
        EACH_VECTOR(at, end) masses += kept[at / LANES] = exp(kept[at / LANES] - peak);
        float share = 1 / sum(masses);
        EACH_VECTOR(at, width)
            store(outputs + row * width + at, at < end ? kept[at / LANES] * share : Floats{}, width - at);
    }
}

void logit_sums(float* sums, const Stored* logits, const float* sharpness, Index rows, Index width) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (Index row = 0; row < rows; row++) {
        const Stored* own = logits + row * width;
        Floats peaks = Floats{} + LOWEST, masses = {}, moments = {};
        EACH_VECTOR(at, width) peaks = larger(within(load(own + at, width - at), width - at, LOWEST), peaks);
        float peak = highest(peaks) * sharpness[row];
        EACH_VECTOR(at, width) {
            Floats below = within(load(own + at, width - at) * sharpness[row] - peak, width - at, LOWEST);
            masses += exp(below);
            moments += exp(below) * below;
        }
        sums[row] = peak, sums[rows + row] = sum(masses), sums[2 * rows + row] = sum(moments);
    }
}

struct Factors {
    float sharpness, normalizer, entropy, by_log_prob, by_entropy;
};

void logit_gradient(Stored* grads, const Stored* logits, const Factors* factors, const Index* targets, Index rows,
                    Index width) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (Index row = 0; row < rows; row++) {
        Factors its = factors[row];
        EACH_VECTOR(at, width) {
            Floats log_probs = load(logits + row * width + at, width - at) * its.sharpness - its.normalizer;
            Floats hit = LANE == (int)(targets[row] - at) ? Floats{} + its.by_log_prob : Floats{};
            Floats pull = its.by_log_prob + its.by_entropy * (log_probs + its.entropy);
            store(grads + row * width + at, hit - exp(log_probs) * pull, width - at);
        }
    }
}
}

static const Index BLOCK_SIZE = 16;  // As in kernels.py. A multiple of LANES.

// What one token sees of the paged KV cache, in one head: the positions from `start` to `end` of these blocks.
struct Visible {
    const Stored *keys, *values;
    const int* blocks;
    Index start, end;
    Index slot(Index position) const { return blocks[position / BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE; }
};

// Lane i of the result is the sum of rows[i]. Halving them all together takes far fewer shuffles than `sum`.
INLINE Floats sums_of_rows(Floats* rows) {
#pragma GCC unroll 4
    for (int count = LANES / 2; count; count /= 2)
#pragma GCC unroll 8
        for (int at = 0; at < count; at++)
            rows[at] = __builtin_shuffle(rows[2 * at], rows[2 * at + 1], LANE * 2) +
                       __builtin_shuffle(rows[2 * at], rows[2 * at + 1], LANE * 2 + 1);
    return rows[0];
}

// Still to be summed over the lanes.
INLINE Floats dot(const Stored* one, const Stored* other, Index size) {
    Floats total = {};
    Index at = 0;
#if defined(BF16) && defined(__AVX512BF16__)
#pragma GCC unroll 4
    for (; at + 32 <= size; at += 32)
        total = _mm512_dpbf16_ps(total, (__m512bh)_mm512_loadu_si512(one + at),
                                 (__m512bh)_mm512_loadu_si512(other + at));
#endif
#pragma GCC unroll 4
    for (; at < size; at += LANES) total += load(one + at, size - at) * load(other + at, size - at);
    return total;
}

// SIZE is that of a key and of a value where it is a common one, so that its loops unroll; otherwise 0.
template <Index SIZE>
static void attend(Stored* output, const Stored* query, const Visible& seen, Index key_size, Index value_size,
                   float scale, float softcap, float* weights) {
    if (SIZE) key_size = value_size = SIZE;
    Floats peaks = Floats{} + LOWEST, masses = {};
    Index aligned = seen.start / LANES * LANES;
    for (Index first = aligned; first < seen.end; first += LANES) {
        const Stored* keys = seen.keys + seen.slot(first) * key_size;
        Floats products[LANES];
#pragma GCC unroll 16
        for (Index key = 0; key < LANES; key++)
            products[key] = dot(query, keys + (first + key < seen.end ? key : 0) * key_size, key_size);
        Floats scores = sums_of_rows(products) * scale;
        if (softcap) scores = (2.f * sigmoid(scores * (2 / softcap)) - 1.f) * softcap;
        scores = LANE < (int)(seen.start - first) ? Floats{} + LOWEST : scores;
        store(weights + first, scores, LANES);
        peaks = larger(scores, peaks);
    }
    float peak = highest(peaks);
    for (Index at = aligned; at < seen.end; at += LANES) {
        Floats mass = within(exp(load(weights + at, LANES) - peak), seen.end - at, 0);
        store(weights + at, mass, LANES);
        masses += mass;
    }
    float share = 1 / sum(masses);
#pragma GCC unroll 2
    for (Index start = 0; start < value_size; start += 4 * LANES) {
        Floats totals[4] = {};
        for (Index key = seen.start, stop; key < seen.end;) {
            const Stored* value = seen.values + seen.slot(key) * value_size;
            stop = (key / BLOCK_SIZE + 1) * BLOCK_SIZE, stop = stop < seen.end ? stop : seen.end;
            for (; key < stop; key++, value += value_size)
#pragma GCC unroll 4
                for (Index part = 0; part < 4; part++)
                    if (Index at = start + part * LANES; at < value_size)
                        totals[part] += weights[key] * load(value + at, value_size - at);
        }
#pragma GCC unroll 4
        for (Index part = 0; part < 4; part++)
            if (Index at = start + part * LANES; at < value_size)
                store(output + at, totals[part] * share, value_size - at);
    }
}

// Head by head, so that the samples of a group find their prompt in the processor's cache.
extern "C" void paged_attention(Stored* outputs, const Stored* queries, const Stored* keys, const Stored* values,
                                const int* block_tables, const Index* rows, const Index* lengths, Index slots,
                                Index table_width, Index tokens, Index heads, Index sharing, Index key_size,
                                Index value_size, Index window, float scale, float softcap) {
#pragma omp parallel
    {
        float weights[table_width * BLOCK_SIZE];
#pragma omp for collapse(2) schedule(static)
        for (Index head = 0; head < heads; head++)
            for (Index token = 0; token < tokens; token++) {
                Index length = lengths[token];
                Visible seen = {keys + head * slots * key_size, values + head * slots * value_size,
                                block_tables + rows[token] * table_width,
                                window && length > window ? length - window : 0, length};
                for (Index at = (token * heads + head) * sharing, end = at + sharing; at < end; at++) {
                    auto run = key_size != value_size ? attend<0>
                               : key_size == 64       ? attend<64>
                               : key_size == 128      ? attend<128>
                                                      : attend<0>;
                    run(outputs + at * value_size, queries + at * key_size, seen, key_size, value_size, scale,
                        softcap, weights);
                }
            }
    }
}
