// SHA-256 (FIPS 180-4), for the stamp of a weights file. A library can use no other library for it.

#include "entry.h"

// The fractions of the cube roots of the first 64 primes.
static const uint32_t ROUND_CONSTANTS[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

static uint32_t rotate(uint32_t x, int by) { return x >> by | x << (32 - by); }

static void compress_plainly(uint32_t state[8], const unsigned char* block) {
  uint32_t w[64], a = state[0], b = state[1], c = state[2], d = state[3];
  uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
  memcpy(w, block, 64);
  for (int i = 0; i < 64; ++i) {
    if (i < 16) {
      w[i] = __builtin_bswap32(w[i]);
    } else {
      w[i] = w[i - 16] + (rotate(w[i - 15], 7) ^ rotate(w[i - 15], 18) ^ w[i - 15] >> 3) + w[i - 7] +
             (rotate(w[i - 2], 17) ^ rotate(w[i - 2], 19) ^ w[i - 2] >> 10);
    }
    const uint32_t first = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + (g ^ (e & (f ^ g))) +
                           ROUND_CONSTANTS[i] + w[i];
    const uint32_t second = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) | (c & (a | b)));
    h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
  }
  const uint32_t added[8] = {a, b, c, d, e, f, g, h};
  for (int i = 0; i < 8; ++i) state[i] += added[i];
}

#ifdef __x86_64__
#include <cpuid.h>

typedef int SignedQuad __attribute__((vector_size(16)));
typedef uint32_t Quad __attribute__((vector_size(16)));
#define SHA(name, a, b) (Quad) __builtin_ia32_sha256##name((SignedQuad)(a), (SignedQuad)(b))
#define TWO_ROUNDS(a, b, words) \
  (Quad) __builtin_ia32_sha256rnds2((SignedQuad)(a), (SignedQuad)(b), (SignedQuad)(words))

// Several times as fast. The instructions keep the state as (f, e, b, a) and (h, g, d, c).
__attribute__((target("sha,sse4.1"))) static void compress_quickly(uint32_t s[8],
                                                                   const unsigned char* block) {
  Quad first = {s[5], s[4], s[1], s[0]}, second = {s[7], s[6], s[3], s[2]}, w[16], constants;
  memcpy(w, block, 64);
#pragma GCC unroll 16
  for (int i = 0; i < 16; ++i) {
    if (i < 4) {
      for (int lane = 0; lane < 4; ++lane) w[i][lane] = __builtin_bswap32(w[i][lane]);
    } else {
      const Quad seven_back = {w[i - 2][1], w[i - 2][2], w[i - 2][3], w[i - 1][0]};
      w[i] = SHA(msg2, SHA(msg1, w[i - 4], w[i - 3]) + seven_back, w[i - 1]);
    }
    memcpy(&constants, ROUND_CONSTANTS + 4 * i, sizeof constants);
    const Quad words = w[i] + constants, later = {words[2], words[3]};
    second = TWO_ROUNDS(second, first, words);
    first = TWO_ROUNDS(first, second, later);
  }
  s[0] += first[3], s[1] += first[2], s[4] += first[1], s[5] += first[0];
  s[2] += second[3], s[3] += second[2], s[6] += second[1], s[7] += second[0];
}
#endif

Sha256 sha256_start(void) {
  // The fractions of the square roots of the first 8 primes.
  Sha256 digest = {.compress = compress_plainly,
                   .state = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c,
                             0x1f83d9ab, 0x5be0cd19}};
#ifdef __x86_64__
  unsigned words[4];
  if (__get_cpuid_count(7, 0, words, words + 1, words + 2, words + 3) && words[1] & bit_SHA)
    digest.compress = compress_quickly;
#endif
  return digest;
}

void sha256_add(Sha256* digest, const void* data, size_t size) {
  for (const unsigned char* next = data; size;) {
    const size_t held = digest->length % 64, taken = size < 64 - held ? size : 64 - held;
    if (taken < 64) memcpy(digest->block + held, next, taken);
    if (held + taken == 64) digest->compress(digest->state, held ? digest->block : next);
    digest->length += taken, next += taken, size -= taken;
  }
}

void sha256_finish(Sha256* digest, char hexadecimal[65]) {
  const uint64_t bits = __builtin_bswap64(8 * digest->length);
  sha256_add(digest, "\x80", 1);
  while (digest->length % 64 != 56) sha256_add(digest, "", 1);
  sha256_add(digest, &bits, sizeof bits);
  for (int i = 0; i < 8; ++i) sprintf(hexadecimal + 8 * i, "%08x", digest->state[i]);
}
