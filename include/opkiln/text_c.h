/* opkiln/text.h for C, and for any language that can call C. That header says what each option
 * means. A function that can fail returns NULL, or else the reason, which lasts until the thread's
 * next failure. Nothing here prints. */
#ifndef OPKILN_TEXT_C_H
#define OPKILN_TEXT_C_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "opkiln/macros.h"

#if defined(__cplusplus)
extern "C" {
#endif

/* NOLINTBEGIN(modernize-*, readability-identifier-naming) */
typedef struct opkiln_model opkiln_model;

typedef struct opkiln_message {
  const char* role; /* "system", "user" or "assistant". */
  const char* content;
} opkiln_message;

/* All zeros are the defaults. */
typedef struct opkiln_load_options {
  int threads;
  bool mmap;
} opkiln_load_options;

/* Start from opkiln_default_options(). A NaN, and -1 for top_k and seed, mean "not given". */
typedef struct opkiln_options {
  int64_t max_new_tokens;
  double temperature;
  double top_p;
  int64_t top_k;
  double min_p;
  double repetition_penalty;
  double presence_penalty;
  double frequency_penalty;
  int64_t seed;
  const char* const* stop;
  size_t stop_count;
  bool ignore_stop;
  /* Gets each new piece of text, with a zero after it. Returning false stops the answer. */
  bool (*on_text)(const char* piece, size_t length, void* user_data);
  void* user_data;
} opkiln_options;

/* Its pointers last until the model's next answer ends, so they may be passed to that call. */
typedef struct opkiln_generation {
  const char* text;
  size_t text_length;
  const int64_t* tokens;
  size_t token_count;
  const int64_t* prompt;
  size_t prompt_count;
  int64_t cached_tokens;
  const char* stop_reason; /* "stop", "length", "context" or "cancelled". */
  double prefill_seconds;
  double decode_seconds;
  int64_t decode_steps;
} opkiln_generation;

OPKILN_EXPORT opkiln_options opkiln_default_options(void);

/* In all of these, `options` and `result` may be NULL. */
OPKILN_EXPORT const char* opkiln_load(const char* path, const opkiln_load_options* options,
                                      opkiln_model** model);
OPKILN_EXPORT const char* opkiln_generate(opkiln_model* model, const opkiln_message* messages,
                                          size_t count, const opkiln_options* options,
                                          opkiln_generation* result);
OPKILN_EXPORT const char* opkiln_complete(opkiln_model* model, const char* text, bool special,
                                          const opkiln_options* options, opkiln_generation* result);
OPKILN_EXPORT const char* opkiln_complete_tokens(opkiln_model* model, const int64_t* tokens,
                                                 size_t count, const opkiln_options* options,
                                                 opkiln_generation* result);

/* Any thread may call opkiln_stop. */
OPKILN_EXPORT void opkiln_stop(opkiln_model* model);
OPKILN_EXPORT const char* opkiln_reset(opkiln_model* model);
OPKILN_EXPORT int64_t opkiln_context(const opkiln_model* model);
OPKILN_EXPORT const char* opkiln_notice(const opkiln_model* model); /* No error, and never NULL. */
OPKILN_EXPORT void opkiln_free(opkiln_model* model);
/* NOLINTEND(modernize-*, readability-identifier-naming) */

#if defined(__cplusplus)
}
#endif

#endif
