#pragma once

#include <bitset>

#include "opkiln/isa.h"
#include "opkiln/status.h"

namespace opkiln::core {

// Indexed by Isa. These have no order: an Ice Lake has avx512vnni and lacks avxvnni.
using Isas = std::bitset<kIsaCount>;

// Those that this processor and its operating system support. On Linux, the first call asks the
// kernel for AMX's registers; it refuses if a thread has a signal stack too small to save them.
Isas detect_isas();

Isa best_of(Isas isas);

// `request` is the value of OPKILN_ISA. Null or empty means the best.
Status choose_isa(const char* request, Isas available, Isa& chosen);

}  // namespace opkiln::core
