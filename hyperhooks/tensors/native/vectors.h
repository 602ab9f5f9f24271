/* Vectors of BYTES bytes, by the vector extensions of GCC and Clang. The including file defines BYTES,
 * and after this header the few operations that those extensions lack or compile badly:
 *
 *   lesser(a, b), greater(a, b)   b where a is a quiet NaN; lesser_doubles and greater_doubles likewise
 *   zeros_in(x), total_of(count)  a Count of the zeros, and a sum of Counts as an int; zeros_in_doubles likewise
 *   multiply_low(a, b)            the 64-bit products of the low halves of 64-bit lanes
 *   multiply_pairs(a, b)          the products of signed 16-bit lanes, added in pairs
 *   widen_bytes, widen_shorts     half a vector from memory, zero-extended to a whole one
 *   widen_halves                  the same for float16 to float32
 *   load_widened(data)            half a vector of float32 from memory, as float64
 *   widen_floats(floats, half)    one half of a vector as float64. Through an address, GCC would keep the
 *                                 running sum in memory for the whole loop.
 */
#include "kernel.h"

enum { LANES = BYTES / 4, HALF = BYTES / 2 };

typedef float Floats __attribute__((vector_size(BYTES)));
typedef double Doubles __attribute__((vector_size(BYTES)));
typedef uint64_t Longs __attribute__((vector_size(BYTES)));
typedef int32_t Ints __attribute__((vector_size(BYTES)));
typedef uint32_t Words __attribute__((vector_size(BYTES)));
typedef uint16_t Shorts __attribute__((vector_size(BYTES)));
typedef uint8_t Bytes __attribute__((vector_size(BYTES)));

#define LOAD(Type, address) ({ Type loaded_; memcpy(&loaded_, address, sizeof loaded_); loaded_; })
#define STORE(address, value) ({ __typeof__(value) stored_ = (value); memcpy(address, &stored_, BYTES); })
#define ADD_TO(address, value) STORE(address, LOAD(__typeof__(value), address) + (value))

#if defined(__clang__) || __GNUC__ >= 9
#define CONVERT __builtin_convertvector
#else
#define CONVERT(vector, Type) ({                                                          \
    __typeof__(vector) from_ = (vector);                                                  \
    Type to_;                                                                             \
    for (unsigned lane = 0; lane < BYTES / sizeof to_[0]; lane++) to_[lane] = from_[lane]; \
    to_;                                                                                  \
})
#endif

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The lanes are taken apart in little-endian order. The NumPy fallback serves this machine."
#endif
