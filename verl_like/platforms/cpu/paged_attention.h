// Paged attention for decoding on the CPU, compiled as a part of kernels.cpp. A task is one KV head of one token.

#include <algorithm>
#include <memory>

#include "vectors.h"

static const Index BLOCK_SIZE = 16;  // As in kernels.py. A multiple of LANES.
static const Index MAX_HEADS = 4;  // Query heads of a GQA group that share one pass over the values.

// What one token sees of the paged KV cache, in one KV head: the positions from `start` to `end` of these blocks.
struct KVContext {
    const Stored *keys, *values;
    const int* blocks;
    Index start, end, head_dim, v_head_dim;
    const bool* is_selected = nullptr;  // By position. Only under sparse attention.
    Index slot(size_t position) const { return blocks[position / BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE; }
};

// Fetches LANES positions of the next task's context, unless the current one shares them. Blocks are too short and
// scattered for the CPU's own prefetcher.
INLINE void prefetch(const KVContext& next, const KVContext& current, Index position) {
    if (position >= next.end || next.slot(position) == current.slot(position)) return;
    const Index line = 64 / sizeof(Stored), slot = next.slot(position);
    for (Index i = 0; i < LANES * next.head_dim; i += line)
        __builtin_prefetch(next.keys + slot * next.head_dim + i, 0, 2);
    for (Index i = 0; i < LANES * next.v_head_dim; i += line)
        __builtin_prefetch(next.values + slot * next.v_head_dim + i, 0, 2);
}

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

// Writes one query head's unnormalized probabilities by position, and returns their sum with that of its sink, which is
// LOWEST if it has none. HEAD_DIM is a common head_dim, so that the loops unroll, or else 0.
template <Index HEAD_DIM>
static float compute_probs(float* probs, const Stored* query, const KVContext& kv, const KVContext* next, float scale,
                           float softcap, float sink) {
    const Index head_dim = HEAD_DIM ? HEAD_DIM : kv.head_dim, aligned = kv.start / LANES * LANES;
    Floats maxima = Floats{} + sink, sum_exp = {};
    for (Index first = aligned; first < kv.end; first += LANES) {
        if (next) prefetch(*next, kv, first);
        const Stored* keys = kv.keys + kv.slot(first) * head_dim;
        Floats dots[LANES];
#pragma GCC unroll 16
        for (Index key = 0; key < LANES; key++) dots[key] = dot(query, keys + key * head_dim, head_dim);
        Floats scores = reduce_rows(dots) * scale;
        if (softcap) scores = (2.f * sigmoid(scores * (2 / softcap)) - 1.f) * softcap;
        if (kv.is_selected)
            for (int key = 0; key < LANES; key++) scores[key] = kv.is_selected[first + key] ? scores[key] : LOWEST;
        // The slots past the end may hold anything.
        scores = mask_tail(LANE < (int)(kv.start - first) ? Floats{} + LOWEST : scores, kv.end - first, LOWEST);
        store(probs + first, scores, LANES);
        maxima = maximum(scores, maxima);
    }
    float row_max = reduce_max(maxima);
    for (Index i = aligned; i < kv.end; i += LANES) {
        Floats exps = exp(load(probs + i, LANES) - row_max);
        store(probs + i, exps, LANES);
        sum_exp += exps;
    }
    return reduce_sum(sum_exp) + exp(Floats{} + (sink - row_max))[0];
}

// Computes VECTORS vectors of HEADS heads' outputs, from `column` on. A head's `probs` are `stride` after the last's.
template <int HEADS, int VECTORS>
INLINE void sum_values(Stored* outputs, const float* probs, Index stride, const float* sums, const KVContext& kv,
                       Index column) {
    const Index size = kv.v_head_dim, remaining = VECTORS > 1 ? LANES : size - column;
    Floats acc[HEADS][VECTORS] = {};
    for (Index key = kv.start; key < kv.end;) {
        const Stored* value = kv.values + kv.slot(key) * size + column;
        for (Index stop = std::min(round_up(key + 1, BLOCK_SIZE), kv.end); key < stop; key++, value += size)
#pragma GCC unroll 4
            for (int part = 0; part < VECTORS; part++) {
                Floats vector = in_register(load(value + part * LANES, remaining));
#pragma GCC unroll 4
                for (int head = 0; head < HEADS; head++) acc[head][part] += probs[head * stride + key] * vector;
            }
    }
#pragma GCC unroll 4
    for (int head = 0; head < HEADS; head++)
#pragma GCC unroll 4
        for (int part = 0; part < VECTORS; part++)
            store(outputs + head * size + column + part * LANES, acc[head][part] * (1 / sums[head]), remaining);
}

template <int HEADS>
static void compute_outputs(Stored* outputs, const float* probs, Index stride, const float* sums, const KVContext& kv,
                            Index heads) {
    if constexpr (HEADS > 1)
        if (heads < HEADS) return compute_outputs<HEADS - 1>(outputs, probs, stride, sums, kv, heads);
    Index column = 0;
    for (; column + PANEL <= kv.v_head_dim; column += PANEL)
        sum_values<HEADS, TILE_VECTORS>(outputs, probs, stride, sums, kv, column);
    for (; column < kv.v_head_dim; column += LANES) sum_values<HEADS, 1>(outputs, probs, stride, sums, kv, column);
}

// KV head by KV head, so that a prompt's samples find its keys and values in the CPU's cache. `sinks` and
// `selected_keys` are as in `AttentionOptions`, or null. Keys that are not selected are masked, which saves no work.
extern "C" void paged_attention(Stored* outputs, const Stored* queries, const Stored* keys, const Stored* values,
                                const int* block_tables, const Index* seq_indices, const Index* context_lens,
                                const float* sinks, const int* selected_keys, Index num_slots, Index max_blocks,
                                Index num_tokens, Index num_kv_heads, Index group_size, Index head_dim,
                                Index v_head_dim, Index top_k, Index window, Index chunk_size, float scale,
                                float softcap) {
    auto probs_kernel = head_dim == 64 ? compute_probs<64> : head_dim == 128 ? compute_probs<128> : compute_probs<0>;
    auto context = [&](Index kv_head, Index token) {
        Index length = context_lens[token], start = window && length > window ? length - window : 0;
        if (chunk_size) start = std::max(start, (length - 1) / chunk_size * chunk_size);
        return KVContext{keys + kv_head * num_slots * head_dim, values + kv_head * num_slots * v_head_dim,
                         block_tables + seq_indices[token] * max_blocks, start, length, head_dim, v_head_dim};
    };
    const Index stride = (max_blocks + 1) * BLOCK_SIZE;
#pragma omp parallel
    {
        std::unique_ptr<float[]> probs(new float[MAX_HEADS * stride]);
        std::unique_ptr<bool[]> is_selected(selected_keys ? new bool[stride] : nullptr);
#pragma omp for collapse(2) schedule(static)
        for (Index kv_head = 0; kv_head < num_kv_heads; kv_head++)
            for (Index token = 0; token < num_tokens; token++) {
                KVContext kv = context(kv_head, token), next = context(kv_head, std::min(token + 1, num_tokens - 1));
                if (selected_keys) {
                    std::fill_n(is_selected.get(), round_up(kv.end, LANES), false);
                    for (Index i = token * top_k; i < (token + 1) * top_k; i++)
                        if (selected_keys[i] >= 0 && selected_keys[i] < kv.end) is_selected[selected_keys[i]] = true;
                    kv.is_selected = is_selected.get();
                }
                for (Index done = 0; done < group_size; done += MAX_HEADS) {
                    Index first = (token * num_kv_heads + kv_head) * group_size + done;
                    Index heads = std::min(MAX_HEADS, group_size - done);
                    float sums[MAX_HEADS];
                    for (Index head = 0; head < heads; head++)
                        sums[head] = probs_kernel(&probs[head * stride], queries + (first + head) * head_dim, kv,
                                                  done + head == group_size - 1 ? &next : nullptr, scale, softcap,
                                                  sinks ? sinks[kv_head * group_size + done + head] : LOWEST);
                    compute_outputs<MAX_HEADS>(outputs + first * v_head_dim, probs.get(), stride, sums, kv, heads);
                }
            }
    }
}
