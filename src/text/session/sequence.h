// A program's one sequence: the tokens that its state holds, and the ways back to an earlier one.
//
// A recurrent state can't be rewound, and a window layer's ring only by `max_rewind` tokens from
// the furthest that was written. So that part of the state is copied at two checkpoints, each at
// the last moment at which it is in reach. From anywhere else, the text is computed again.
#pragma once

#include "text/session/model.h"

namespace opkiln::text {

class Sequence {
 public:
  explicit Sequence(TextModel& model) : model_(model) {}

  const Tokens& tokens() const { return tokens_; }
  int64_t length() const { return static_cast<int64_t>(tokens_.size()); }

  // Keeps as many as it can of the first `wanted` tokens.
  void go_back(int64_t wanted);

  // Says that a prompt comes next, whose first `shared` tokens were also the last text's.
  void expect_prompt(int64_t shared, int64_t prompt_length);

  // Runs one step, of at least the first of these tokens. Returns the logits after the last it
  // took, as TextModel::step does.
  const float* advance(const int64_t* tokens, int64_t count, bool holds = false);

 private:
  struct Checkpoint {
    int64_t snapshot;      // The number of its copy.
    int64_t position = 0;  // What it keeps in reach. At 0 it is idle.
    int64_t saved = 0;     // How many tokens the copy holds, or 0 before it is made.

    void move_to(int64_t next);
  };

  TextModel& model_;
  Tokens tokens_;
  int64_t furthest_ = 0;
  Checkpoint prompt_end_{0};  // For the next turn, since a template may rewrite the last answer.
  Checkpoint fork_{1};        // Where two texts parted, as after a system prompt.
};

}  // namespace opkiln::text
