/* A conversation of two turns with a model that `opkiln export` wrote. */
#include <opkiln/text_c.h>
#include <stdio.h>
#include <stdlib.h>

static bool print_piece(const char* piece, size_t length, void* stream) {
  return fwrite(piece, 1, length, stream) == length && fflush(stream) == 0;
}

static void check(const char* error) {
  if (error == NULL) return;
  fprintf(stderr, "chat: %s\n", error);
  exit(1);
}

int main(int argc, char** argv) {
  check(argc == 4 ? NULL : "usage: chat MODEL.pte QUESTION FOLLOW-UP");
  opkiln_model* model = NULL;
  check(opkiln_load(argv[1], NULL, &model));

  opkiln_options options = opkiln_default_options();
  options.max_new_tokens = 64;
  options.on_text = print_piece;
  options.user_data = stdout;

  opkiln_message messages[3] = {{"user", argv[2]}};
  opkiln_generation answer;
  check(opkiln_generate(model, messages, 1, &options, &answer));
  puts("");

  /* The model gets the whole conversation again, and computes only what is new in it. */
  messages[1] = (opkiln_message){"assistant", answer.text};
  messages[2] = (opkiln_message){"user", argv[3]};
  check(opkiln_generate(model, messages, 3, &options, &answer));
  printf("\n%lld of %zu tokens were cached\n", (long long)answer.cached_tokens,
         answer.prompt_count);

  opkiln_free(model);
  return 0;
}
