// Fused CPU kernels: RMSNorm, SwiGLU, RoPE, causal softmax, and the LM head's passes over its logits.
// Each makes one pass over memory where torch makes several. kernels.py is their Python side.
// No result depends on the number of threads.

#include "paged_attention.h"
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
