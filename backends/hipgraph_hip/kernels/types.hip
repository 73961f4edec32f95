// Element types, and the conversions of docs/numerics.md.

#define UNROLL _Pragma("unroll")

namespace math {
LIBRARY_FUNCTION(ceil) LIBRARY_FUNCTION(erf) LIBRARY_FUNCTION(exp) LIBRARY_FUNCTION(expm1) LIBRARY_FUNCTION(fabs)
LIBRARY_FUNCTION(floor) LIBRARY_FUNCTION(log) LIBRARY_FUNCTION(log1p) LIBRARY_FUNCTION(rint) LIBRARY_FUNCTION(rsqrt)
LIBRARY_FUNCTION(sin) LIBRARY_FUNCTION(sqrt) LIBRARY_FUNCTION(tan) LIBRARY_FUNCTION(tanh) LIBRARY_FUNCTION(cos)
}  // namespace math

using i8 = signed char;
using i64 = long long;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
struct boolean { u8 byte; };
struct i4 { u8 code; };  // Like the 4- and 6-bit floats, it is packed only in the caller's arrays.

// A floating type of a byte or less. Codes above LARGEST are NaN, or the first of them infinity. An FNUZ type has
// no infinity, and its only NaN is where -0 would be.
template <int EXPONENT_BITS, int MANTISSA_BITS, u32 LARGEST_CODE, bool FNUZ>
struct Minifloat {
  static constexpr int MANTISSA = MANTISSA_BITS, BIAS = (1 << (EXPONENT_BITS - 1)) - !FNUZ;
  static constexpr u32 SIGN = 1 << (EXPONENT_BITS + MANTISSA), LARGEST = LARGEST_CODE;
  static constexpr bool IS_FNUZ = FNUZ, HAS_INFINITY = LARGEST + 2 < SIGN;
  static constexpr u32 NAN_CODE = FNUZ ? SIGN : LARGEST + 1 < SIGN ? SIGN - 1 : 0;  // 0 if it has no NaN
  u8 code;
};
using e4m3 = Minifloat<4, 3, 0x7e, false>;
using e5m2 = Minifloat<5, 2, 0x7b, false>;
using e4m3_fnuz = Minifloat<4, 3, 0x7f, true>;
using e5m2_fnuz = Minifloat<5, 2, 0x7f, true>;
using e2m3 = Minifloat<2, 3, 0x1f, false>;
using e3m2 = Minifloat<3, 2, 0x1f, false>;
using e2m1 = Minifloat<2, 1, 0x7, false>;
using e8m0 = Minifloat<8, 0, 0xfe, false>;  // powers of two alone: no sign, and no zero

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class T> constexpr bool is_16_bit = is_same<T, f16> || is_same<T, bf16>;
template <class T> constexpr bool is_minifloat = false;
template <int E, int M, u32 LARGEST, bool FNUZ> constexpr bool is_minifloat<Minifloat<E, M, LARGEST, FNUZ>> = true;
template <class T> constexpr bool is_narrow = is_16_bit<T> || is_minifloat<T>;
template <class T> constexpr bool is_floating = is_narrow<T> || is_same<T, float> || is_same<T, double>;
template <class T> constexpr int WIDTH_OF = is_same<T, i4> || is_same<T, e2m1> ? 4
                                          : is_same<T, e2m3> || is_same<T, e3m2> ? 6 : 8 * sizeof(T);

template <bool CONDITION, class Then, class Else> struct Choice { using type = Then; };
template <class Then, class Else> struct Choice<false, Then, Else> { using type = Else; };
template <bool CONDITION, class Then, class Else> using Choose = typename Choice<CONDITION, Then, Else>::type;

// An element of T as arithmetic sees it, and as memory holds it.
template <class T> using Value = Choose<sizeof(T) == 8, T, Choose<is_floating<T>, float, int>>;
template <class T> using Bits = Choose<sizeof(T) == 8, u64, u32>;

// Of a floating type's largest finite value.
template <class T> constexpr Bits<T> LARGEST_BITS = T::LARGEST;
template <> constexpr u32 LARGEST_BITS<f16> = 0x7bff;
template <> constexpr u32 LARGEST_BITS<bf16> = 0x7f7f;
template <> constexpr u32 LARGEST_BITS<float> = 0x7f7fffff;
template <> constexpr u64 LARGEST_BITS<double> = 0x7fefffffffffffff;

template <class T> DEVICE constexpr T smaller(T a, T b) { return a < b ? a : b; }

constexpr u32 QUIET_NAN = 0x7fc00000;
DEVICE float infinity() { return float_of(0x7f800000); }

#ifndef HAS_BF16_PAIR
DEVICE u32 bf16_pair(float low, float high) {
  constexpr u32 JUST_UNDER_HALF = 0x7fff;
  auto round = [](float x) { return x != x ? QUIET_NAN : bits_of(x) + JUST_UNDER_HALF + (bits_of(x) >> 16 & 1); };
  return round(low) >> 16 | (round(high) & 0xffff0000);
}
#endif

template <class T>
DEVICE u32 pair_of(float low, float high) {
  if constexpr (is_same<T, f16>) return f16_pair(low, high);
  else return bf16_pair(low, high);
}

constexpr int FLOAT_MANTISSA = 23, FLOAT_BIAS = 127;
constexpr u32 LEAST_E8M0 = 1 << (FLOAT_MANTISSA - 1);  // the bits of 2^-127, a subnormal float

DEVICE float power_of_two(int exponent) { return float_of((exponent + FLOAT_BIAS) << FLOAT_MANTISSA); }

// In a float's low exponent bits, a code has its own value but for the bias, even if it is subnormal.
template <class T>
DEVICE float float_of_minifloat(u32 code) {
  if (is_same<T, e8m0> && code == 0) return float_of(LEAST_E8M0);
  const u32 magnitude = code & (T::SIGN - 1);
  float x = float_of(magnitude << (FLOAT_MANTISSA - T::MANTISSA)) * power_of_two(FLOAT_BIAS - T::BIAS);
  if (T::HAS_INFINITY && magnitude == T::LARGEST + 1) x = infinity();
  else if (T::IS_FNUZ ? code == T::SIGN : magnitude > T::LARGEST) x = float_of(QUIET_NAN);
  return code & T::SIGN ? -x : x;
}

// Adding a float whose last place is the minifloat's rounds to nearest even, and leaves the significand in its bits.
// Infinity stays infinity where the type has it, for the sake of copies: `convert` has removed any other.
template <class T>
DEVICE u32 minifloat_of(float x) {
  constexpr int LEAST_EXPONENT = 1 - T::BIAS;
  const float size = smaller(math::fabs(x), float_of_minifloat<T>(T::LARGEST));
  const int own = int(bits_of(size) >> FLOAT_MANTISSA) - FLOAT_BIAS;
  const int exponent = own < LEAST_EXPONENT ? LEAST_EXPONENT : own;
  const float aligner = power_of_two(exponent + FLOAT_MANTISSA - T::MANTISSA);
  u32 magnitude = ((exponent - LEAST_EXPONENT) << T::MANTISSA) + bits_of(size + aligner) - bits_of(aligner);
  if (x != x) return T::NAN_CODE;
  if (T::HAS_INFINITY && math::fabs(x) == infinity()) ++magnitude;
  return bits_of(x) >> 31 && (magnitude || !T::IS_FNUZ) ? T::SIGN | magnitude : magnitude;
}

// To the nearest power of two, and up on a tie.
DEVICE u32 e8m0_of(float x) {
  constexpr u32 HALF_A_STEP = 1 << (FLOAT_MANTISSA - 1);
  if (x != x) return e8m0::NAN_CODE;
  if (x < float_of(LEAST_E8M0 + LEAST_E8M0 / 2)) return 0;
  return smaller((bits_of(x) + HALF_A_STEP) >> FLOAT_MANTISSA, e8m0::LARGEST);
}

// Two codes of a type of one byte, the first lowest.
template <class T>
DEVICE u32 minifloat_pair(float low, float high) {
#ifdef HAS_FP8_PAIR
  if constexpr (is_same<T, e4m3>) return e4m3_pair(low, high);
  if constexpr (is_same<T, e5m2>) {
    return e5m2_pair(low, high) + (math::fabs(low) == infinity()) + ((math::fabs(high) == infinity()) << 8);
  }
#endif
  if constexpr (is_same<T, e8m0>) return e8m0_of(low) | e8m0_of(high) << 8;
  else return minifloat_of<T>(low) | minifloat_of<T>(high) << 8;
}

template <class T>
DEVICE Value<T> decode(Bits<T> bits) {
  if constexpr (is_same<T, double>) return double_of(bits);
  else if constexpr (is_minifloat<T>) return float_of_minifloat<T>(bits);
  else if constexpr (is_same<T, float>) return float_of(bits);
  else if constexpr (is_same<T, bf16>) return float_of(bits << 16);
  else if constexpr (is_same<T, f16>) return float_of_f16(bits);
  else if constexpr (is_same<T, boolean>) return bits != 0;
  else if constexpr (is_same<T, i4>) return int(bits << 28) >> 28;
  else return T(bits);
}

template <class T>
DEVICE Bits<T> encode(Value<T> value) {
  if constexpr (is_16_bit<T>) return pair_of<T>(value, 0.0f);
  else if constexpr (is_minifloat<T>) return u8(minifloat_pair<T>(value, 0.0f));
  else if constexpr (is_same<T, i4>) return value & 0xf;
  else if constexpr (is_floating<T>) return bits_of(value);
  else if constexpr (sizeof(T) == 1) return u8(value);
  else return value;
}

// Rounds toward zero and sets the last bit if anything was lost, so that a later rounding is the only one.
DEVICE float round_to_odd(double x) {
  const float nearest = float(x);
  if (double(nearest) == x || x != x) return nearest;
  return float_of((bits_of(nearest) - (math::fabs(double(nearest)) > math::fabs(x))) | 1);
}

DEVICE float round_to_odd(int x) {
  constexpr int EXACT_LIMIT = 1 << 24, SPARE = 0xff;
  return x > -EXACT_LIMIT && x < EXACT_LIMIT ? x : (x | ((x & SPARE) + SPARE)) & ~SPARE;
}

// To an integer: half to even, saturating, and 0 for NaN.
template <class To, class From>
DEVICE Value<To> saturate(From x) {
  constexpr bool IS_SIGNED = !is_same<To, u8>;
  constexpr u64 PAST_HIGHEST = u64(1) << (WIDTH_OF<To> - IS_SIGNED);
  constexpr Value<To> HIGHEST = PAST_HIGHEST - 1, LOWEST = IS_SIGNED ? -HIGHEST - 1 : 0;
  const From whole = math::rint(x);
  return x != x ? 0 : whole >= From(PAST_HIGHEST) ? HIGHEST : whole <= From(LOWEST) ? LOWEST : Value<To>(whole);
}

// A value of the type To. A narrow one is not rounded yet: a store rounds it, two at a time if it can, and any other
// use goes through `rounded`.
template <class To, class From>
DEVICE Value<To> convert(From x) {
  if constexpr (is_same<To, boolean>) return x != From(0);
  else if constexpr (is_narrow<To> && sizeof(From) == 8) return convert<To>(round_to_odd(double(x)));
  else if constexpr (is_narrow<To> && is_same<From, int>) return round_to_odd(x);
  else if constexpr (is_same<To, e5m2>) return math::fabs(float(x)) == infinity() ? float_of(bits_of(float(x)) - 1) : x;
  else if constexpr (is_floating<To>) return Value<To>(x);
  else if constexpr (is_floating<From>) return saturate<To>(x);
  else if constexpr (is_same<To, i4>) return decode<i4>(x);
  else return To(x);
}

template <class T>
DEVICE float rounded(float x) {
  // In the high half, a bfloat16 already is a float.
  if constexpr (is_same<T, bf16>) return float_of(bf16_pair(0.0f, x));
  else return decode<T>(encode<T>(x));
}

// N consecutive elements as memory holds them. They move in accesses of up to 16 bytes, aligned to their size.
template <class T, int N>
struct Run {
  static constexpr int BYTES = N * sizeof(T), WORDS = (BYTES + 3) / 4, PER_ACCESS = WORDS < 4 ? WORDS : 4;
  using Access = Words<PER_ACCESS>;
  u32 words[WORDS];

  DEVICE void load(const void* address) {
    if constexpr (BYTES < 4) {
      words[0] = *static_cast<const Choose<BYTES == 1, u8, u16>*>(address);
    } else {
      UNROLL for (int i = 0; i < WORDS; i += PER_ACCESS) {
        const Access access = static_cast<const Access*>(address)[i / PER_ACCESS];
        UNROLL for (int j = 0; j < PER_ACCESS; ++j) words[i + j] = access[j];
      }
    }
  }

  DEVICE void store(void* address) const {
    if constexpr (BYTES < 4) {
      *static_cast<Choose<BYTES == 1, u8, u16>*>(address) = words[0];
    } else {
      UNROLL for (int i = 0; i < WORDS; i += PER_ACCESS) {
        Access access;
        UNROLL for (int j = 0; j < PER_ACCESS; ++j) access[j] = words[i + j];
        static_cast<Access*>(address)[i / PER_ACCESS] = access;
      }
    }
  }

  DEVICE Bits<T> bits(int i) const {
    if constexpr (sizeof(T) == 8) return joined(words[2 * i], words[2 * i + 1]);
    else if constexpr (sizeof(T) == 4 || N == 1) return words[i];
    else return words[i * sizeof(T) / 4] >> (8 * i * sizeof(T) % 32) & ((1u << 8 * sizeof(T)) - 1);
  }

  DEVICE Value<T> operator[](int i) const { return decode<T>(bits(i)); }

  // The run whose element i has the bits `bits_at(i)`.
  template <class Function>
  static DEVICE Run of_bits(Function bits_at) {
    Run run = {};
    UNROLL for (int i = 0; i < N; ++i) {
      const Bits<T> bits = bits_at(i);
      run.words[i * sizeof(T) / 4] |= u32(bits) << (8 * i * sizeof(T) % 32);
      if constexpr (sizeof(T) == 8) run.words[2 * i + 1] = bits >> 32;
    }
    return run;
  }

  // The run whose element i is `value_at(i)`, rounded.
  template <class Function>
  static DEVICE Run of_values(Function value_at) {
    if constexpr (is_16_bit<T> && N > 1) {
      Run run;
      UNROLL for (int i = 0; i < WORDS; ++i) run.words[i] = pair_of<T>(value_at(2 * i), value_at(2 * i + 1));
      return run;
    } else if constexpr (is_minifloat<T> && N % 2 == 0) {
      Run run = {};
      UNROLL for (int i = 0; i < N; i += 2) run.words[i / 4] |= minifloat_pair<T>(value_at(i), value_at(i + 1)) << i % 4 * 8;
      return run;
    } else {
      return of_bits([&](int i) { return encode<T>(value_at(i)); });
    }
  }
};

// The value that the lane whose number differs by `mask` holds.
template <class T>
DEVICE T exchanged(T value, int mask) {
  const Bits<T> bits = encode<T>(value);
  if constexpr (sizeof(T) == 8) return decode<T>(shuffle_xor(bits, mask) | u64(shuffle_xor(bits >> 32, mask)) << 32);
  else return decode<T>(shuffle_xor(bits, mask));
}
