// erfinv and its derivative in single precision, from operations that IEEE 754 rounds exactly, so
// every device gives the same bits. See ops/scalar_math.h for the rules that let each compile
// this.
//
// As in Giles, "Approximating the erfinv function", erfinv(x) / x is a polynomial in
// w = -log(1 - x^2), or in its root in the tails. The logarithm here is to base 2, and each
// polynomial is a minimax fit of the relative error, refitted as each coefficient was rounded.
#pragma once

#include "ops/scalar_math.h"

namespace opkiln {
namespace ops {

// What the functions below need of a type. The CPU has another of these for SIMD vectors.
struct ScalarFloat {
  using Float = float;
  using Int = int;

  OPKILN_HOST_DEVICE static float splat(float value) { return value; }
  OPKILN_HOST_DEVICE static float multiply_add(float a, float b, float c) { return fma(a, b, c); }
  OPKILN_HOST_DEVICE static float root(float value) { return sqrt(value); }
  OPKILN_HOST_DEVICE static float to_float(int value) { return static_cast<float>(value); }
  OPKILN_HOST_DEVICE static bool all(bool condition) { return condition; }

  template <class To, class From>
  OPKILN_HOST_DEVICE static To reinterpret(From value) {
#if defined(__METAL_VERSION__)
    return as_type<To>(value);
#else
    return __builtin_bit_cast(To, value);
#endif
  }
};

template <class M>
OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE typename M::Float horner(typename M::Float /*x*/,
                                                                 float lowest) {
  return M::splat(lowest);
}

// The coefficients start at the constant term.
template <class M, class... Higher>
OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE typename M::Float horner(typename M::Float x, float lowest,
                                                                 float linear, Higher... higher) {
  return M::multiply_add(horner<M>(x, linear, higher...), x, M::splat(lowest));
}

// For a positive, normal value.
template <class M>
OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE typename M::Float minus_log2(typename M::Float value) {
  using Float = typename M::Float;
  const int root_of_half = 0x3f3504f3;
  const auto shifted =
      (M::template reinterpret<typename M::Int>(value) & 0x7fffffff) - root_of_half;
  // value = (1 + f) * 2^(shifted >> 23), with 1 + f between the roots of a half and of two.
  const Float f = M::template reinterpret<Float>((shifted & 0x7fffff) + root_of_half) - 1.0F;
  const Float slope =
      horner<M>(f, 1.44269502F, -0.721347392F, 0.48090899F, -0.360700518F, 0.287952453F,
                -0.239016145F, 0.215492114F, -0.206781119F, 0.125804633F);
  return -M::multiply_add(slope, f, M::to_float(shifted >> 23));
}

template <class M>
OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE typename M::Float one_minus_square(typename M::Float x) {
  return M::multiply_add(-x, x, M::splat(1.0F));
}

// `w` is minus_log2(one_minus_square(x)).
template <class M>
OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE typename M::Float erfinv_from_log(typename M::Float x,
                                                                          typename M::Float w) {
  using Float = typename M::Float;
  const Float rest = one_minus_square<M>(x);
  const Float central =
      horner<M>(w, 0.886226952F, 0.160818875F, 0.00555228814F, -0.00078355911F, -2.42293427e-05F,
                4.62885464e-06F, 1.17463583e-06F, -2.85123889e-07F, 2.64632707e-08F,
                -1.22580546e-09F, 2.36340912e-11F);
  const auto is_central = rest > 1.0F / 512;  // All but a thousandth of (-1, 1).
  if (M::all(is_central)) return central * x;

  const Float tail =
      horner<M>(M::root(w) - 3.5F, 2.74684882F, 0.832441509F, 0.00811101589F, -0.00570609793F,
                0.00351952109F, -0.00169344351F, 0.000525213545F, -7.70293555e-05F);
  const Float beyond = rest == 0.0F ? M::splat(INFINITY) : M::splat(NAN);
  return (is_central ? central : rest > 0.0F ? tail : beyond) * x;
}

template <class M = ScalarFloat>
OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE typename M::Float erfinv_float(typename M::Float x) {
  return erfinv_from_log<M>(x, minus_log2<M>(one_minus_square<M>(x)));
}

// The derivative where erfinv gives y, which is sqrt(pi) / 2 * exp(y^2).
template <class M>
OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE typename M::Float slope_from_erfinv(typename M::Float y) {
  using Float = typename M::Float;
  const Float square = y * y;
  // Beside 2^23, a float's last place is worth one, so the sum holds the nearest power of two.
  const Float log2_e = M::splat(1.44269504F);
  const Float power = M::multiply_add(square, log2_e, M::splat(8388608.0F));
  const Float f = M::multiply_add(square, log2_e, 8388608.0F - power);
  const auto exponent = M::template reinterpret<typename M::Int>(power) & 63;
  const Float slope = horner<M>(f, 0.886226952F, 0.614285707F, 0.212893412F, 0.0491883419F,
                                0.00854161847F, 0.00118897355F, 9.25409622e-05F) *
                      M::template reinterpret<Float>((exponent + 127) << 23);
  return square < 16.0F ? slope : square;  // Only infinity and NaN are beyond.
}

template <class M = ScalarFloat>
OPKILN_HOST_DEVICE OPKILN_ALWAYS_INLINE typename M::Float erfinv_slope_float(typename M::Float x) {
  return slope_from_erfinv<M>(erfinv_float<M>(x));
}

}  // namespace ops
}  // namespace opkiln
