add_library(opkiln_tokenizer STATIC bpe.cpp chat.cpp codec.cpp frame.cpp markers.cpp
  pattern.cpp steps.cpp tables.cpp tokenizer.cpp
  unicode.cpp)
target_include_directories(opkiln_tokenizer PUBLIC ..)
