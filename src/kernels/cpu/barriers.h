// Compiler barriers. None emits an instruction: each hides a fact that the optimizer would use to
// hoist or cache values, and so run out of registers. simd::pin is the one for vectors.
#pragma once

#include "opkiln/macros.h"

namespace opkiln::cpu {

// The compiler forgets where an integer or a pointer came from, and has it in a register here.
template <class T>
OPKILN_ALWAYS_INLINE void hide_value(T& value) {
  asm("" : "+r"(value));
}

// The same for two members of a struct. Through references, GCC would keep it on the stack longer.
#define OPKILN_HIDE_VALUES(first, second) asm("" : "+r"(first), "+r"(second))

// hide_value for a value that a loop doesn't change, where that barrier itself would be hoisted.
template <class T>
OPKILN_ALWAYS_INLINE void hide_invariant(T& value) {
  asm volatile("" : "+r"(value));
}

// `object` is in memory here, and later uses load it from there.
template <class T>
OPKILN_ALWAYS_INLINE void keep_in_memory(T& object) {
  asm("" : "+m"(object));
}

// No load or store moves across this.
OPKILN_ALWAYS_INLINE void memory_barrier() { asm("" ::: "memory"); }

}  // namespace opkiln::cpu
