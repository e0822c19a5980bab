#pragma once

#include <string>
#include <vector>

#include "runtimes/executorch/program/program.h"
#include "text/codec.h"
#include "text/session/sampler.h"

namespace opkiln::text {

// The methods of a program that `opkiln export` wrote. Every failure is a std::runtime_error.
class TextModel {
 public:
  static bool is_one(const executorch_runtime::Program& program);

  explicit TextModel(executorch_runtime::Program& program);

  const std::string& path() const { return program_.path(); }
  int64_t context() const { return context_; }
  int64_t max_tokens() const { return max_tokens_; }
  int64_t vocabulary_size() const { return vocabulary_size_; }
  const Tokens& stop_tokens() const { return stop_tokens_; }
  const std::vector<std::string>& stop_strings() const { return stop_strings_; }
  const Penalties& penalties() const { return penalties_; }
  const Codec& codec() const { return codec_; }

  // How many tokens the state can go back, from the furthest that it has held since position 0.
  int64_t max_rewind() const { return max_rewind_; }
  // If there is such a limit, these copy the part of the state that sets it.
  bool has_snapshots() const { return fleeting_bytes_ > 0; }
  void save(int64_t snapshot) { program_.save_state("forward", snapshot, fleeting_bytes_); }
  void restore(int64_t snapshot) { program_.restore_state("forward", snapshot); }

  // Says how long the text is about to be.
  void expect_length(int64_t length);

  // Takes at most max_tokens(). Returns the logits after the last, which last until the next call.
  // If it `holds` them, it returns null and leaves them on the GPU.
  const float* step(const int64_t* tokens, int64_t count, int64_t position, bool holds);

  bool can_hold_logits() const { return can_hold_logits_; }
  // The op _sample_rows on the held logits, with its other inputs. Gives a token and a count of
  // draws.
  const int64_t* sample_held(const std::vector<executorch_runtime::Tensor>& others);

 private:
  // Each of a constant method's results, or none if the program lacks the method.
  template <class T>
  std::vector<T> read_all(const std::string& method);
  template <class T>
  T read_one(const std::string& method, T otherwise);
  int64_t read_count(const char* method);
  int64_t read_version();
  Codec read_codec();
  Penalties read_penalties();
  void read_rewind_limit();
  std::runtime_error damaged(const std::string& what) const;

  executorch_runtime::Program& program_;
  int64_t version_;
  int64_t context_;
  int64_t max_tokens_;
  int64_t vocabulary_size_ = 0;
  int64_t max_rewind_ = 0;
  int64_t fleeting_bytes_ = 0;
  bool can_hold_logits_ = false;
  Tokens stop_tokens_;
  std::vector<std::string> stop_strings_;
  Penalties penalties_;
  Codec codec_;
};

}  // namespace opkiln::text
