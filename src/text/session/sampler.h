// Drives the op _sample through one answer, as python/opkiln/_text/sampling.py does.
#pragma once

#include "opkiln/text.h"
#include "ops/sample/sample.h"
#include "text/bpe.h"

namespace opkiln::text {

// As in python/opkiln/_text/penalties.py.
struct Penalties {
  double repetition = 1;
  double presence = 0;
  double frequency = 0;
  int64_t no_repeat_ngram_size = 0;
  int64_t min_length = 0;
  int64_t min_new_tokens = 0;
  Tokens suppress_tokens;
  Tokens begin_suppress_tokens;
};

class TextModel;

// Every failure is a std::runtime_error.
class Sampler {
 public:
  // `own` are the model's penalties, which the options override. A wrong option is refused here.
  Sampler(const GenerateOptions& options, Penalties own, Tokens prompt, Tokens stop_tokens);

  int64_t pick(const float* logits, int64_t count);
  // The same token, from the logits that the model holds on the GPU.
  int64_t pick_held(TextModel& model);

 private:
  bool penalizes(const Tokens& suppressed) const;
  Tokens suppressed_now() const;

  ops::SampleArgs settings_;
  Penalties penalties_;
  Tokens history_;
  Tokens stop_tokens_;
};

}  // namespace opkiln::text
