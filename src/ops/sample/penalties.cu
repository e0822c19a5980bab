// The steps of penalties.cpp, with its roundings, by a block for each row.
#include "ops/sample/rows.cuh"

namespace opkiln::ops::draw {
namespace {

template <class Body>
__device__ void for_each(const int64_t* tokens, int64_t count, const Body& body) {
  for (int64_t at = threadIdx.x; at < count; at += kRowThreads) body(tokens[at]);
  __syncthreads();
}

__device__ void penalize_answer(const Settings& settings, const int64_t* answer, int64_t count,
                                unsigned* repeats, float* scores) {
  const auto first = static_cast<float>(settings[kFrequencyPenalty] + settings[kPresencePenalty]);
  const auto later = static_cast<float>(settings[kFrequencyPenalty]);
  if (first == 0 && later == 0) return;
  for_each(answer, count, [&](int64_t token) { repeats[token] = 0; });
  for_each(answer, count, [&](int64_t token) { atomicAdd(repeats + token, 1); });
  for_each(answer, count, [&](int64_t token) {
    unsigned left = atomicExch(repeats + token, 0);  // One thread gets them all.
    if (left == 0) return;
    float score = scores[token] - first;
    while (--left > 0) score -= later;
    scores[token] = score;
  });
}

__device__ void ban_repeated_ngrams(const int64_t* history, int64_t count, int64_t size,
                                    float* scores) {
  for (int64_t first = threadIdx.x; size > 0 && first <= count - size; first += kRowThreads) {
    int64_t same = 0;
    while (same < size - 1 && history[first + same] == history[count - (size - 1) + same]) ++same;
    if (same == size - 1) scores[history[first + same]] = -INFINITY;
  }
}

__global__ void __launch_bounds__(kRowThreads)
    penalize_kernel(const Rows rows, const int64_t* tokens, int64_t token_count,
                    unsigned* repeats) {
  await_earlier_kernels();
  const int64_t row = blockIdx.x;
  const Settings settings(rows.settings, row);
  if (settings.tokens() == 0) return;
  const float* logits = rows.logits + row * rows.vocabulary;
  float* scores = rows.penalized + row * rows.vocabulary;
#pragma unroll 16
  for (int64_t at = threadIdx.x; at < rows.vocabulary; at += kRowThreads) scores[at] = logits[at];

  double used = 0;
  for (int64_t earlier = 0; earlier < row; ++earlier) {
    used += Settings(rows.settings, earlier).tokens();
  }
  bool is_valid = settings.are_valid() && used >= 0 &&
                  used + settings.tokens() <= static_cast<double>(token_count);
  const int64_t* history = tokens + (is_valid ? static_cast<int64_t>(used) : 0);
  for_each(history, is_valid ? static_cast<int64_t>(settings.tokens()) : 0,
           [&](int64_t token) { is_valid &= token >= 0 && token < rows.vocabulary; });
  if (!__syncthreads_and(is_valid)) {
    if (threadIdx.x == 0) scores[0] = NAN;
    return;
  }

  const int64_t length = settings.whole(kHistoryCount);
  const int64_t prompt = min(settings.whole(kPromptLength), length);
  const auto penalty = static_cast<float>(settings[kRepetitionPenalty]);
  for_each(history, length, [&](int64_t token) {
    const float logit = logits[token];
    scores[token] = logit < 0 ? logit * penalty : __fdiv_rn(logit, penalty);
  });
  penalize_answer(settings, history + prompt, length - prompt, repeats + row * rows.vocabulary,
                  scores);
  ban_repeated_ngrams(history, length, settings.whole(kNoRepeatNgramSize), scores);
  for_each(history + length, settings.whole(kSuppressedCount),
           [&](int64_t token) { scores[token] = -INFINITY; });
}

}  // namespace

Status penalize_rows(const Queue& queue, const TensorView& tokens, Rows& rows) {
  unsigned* repeats = nullptr;
  OPKILN_TRY(queue.context.scratch(rows.penalized, rows.count * rows.vocabulary));
  OPKILN_TRY(queue.context.scratch(repeats, rows.count * rows.vocabulary));
  return queue.launch({static_cast<unsigned>(rows.count), kRowThreads}, penalize_kernel, rows,
                      tokens.as<int64_t>(), tokens.size(0), repeats);
}

}  // namespace opkiln::ops::draw
