// The parts of a declaration that are copied into schemas and generated Python as they are written.
// PyTorch and ExecuTorch would trip over a bad one much later, and not say whose it was.
#pragma once

#include "core/operator.h"

namespace opkiln::core {

Status check_argument_name(const Argument& arg);

// Sets default_scalar.
Status parse_default(Argument& arg);

// Reads what op.stands_for() was given: "aten::cummax", or "aten::sort.stable(x, _, dim)".
Status parse_foreign_op(const Operator& op, std::string_view text, ForeignOp& foreign);

}  // namespace opkiln::core
