// What the two ways to pick a token share: entry/pick.c, and backends/cuda/kernels/pick.cu.
//
// `top_k` and `top_p` each set a floor under the logits' keys, which is found a digit at a time from
// histograms. Probabilities are whole numbers, so their sums are the same in any order.
//
// This is both C and CUDA, and includes nothing.

typedef unsigned long long Amount;

enum { PICK_FLOAT32, PICK_FLOAT16, PICK_BFLOAT16 };
// In place of a token, where the largest logit is one of these.
enum { PICKED_NAN = -1, PICKED_INFINITY = -2, PICKED_MINUS_INFINITY = -3 };
enum { MOST_TEXTS = 256, MOST_TOKENS = 1 << 23, WEIGHT_BITS = 40 };
enum { DIGITS = 3, DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS };

// Each is one launch. A search has one for each digit.
enum { STAGE_PEAKS, STAGE_TOP_K, STAGE_TOP_P = STAGE_TOP_K + DIGITS, STAGE_SUMS = STAGE_TOP_P + DIGITS, STAGE_CHOICE };
enum { PICK_THREADS = 256, TILE_TOKENS = 2048, PICK_SHARED_BYTES = 2 * BINS * 4 + 256 };

typedef struct {
  long long stride;  // From one text's logits to the next one's, in elements.
  int type, tokens;
  int top_k;          // 0: no limit.
  float temperature;  // 0: the likeliest.
  double top_p;       // 1: no limit.
  int stage, previous;
} Picking;

// The digits that have been found, and the amount that keys with those must still make up.
typedef struct { unsigned floor, digits; Amount wanted; } Search;
typedef struct { Amount histograms[STAGE_SUMS - STAGE_TOP_K][BINS]; Search searches[STAGE_CHOICE]; } TextScratch;
typedef struct { Amount best, sum; } TileScratch;
// On the host. The kernel reads the one, and replaces it with the other.
typedef union { double uniform; long long token; } Draw;

// Keys are in the order of their logits, with NaN last.
static inline unsigned key_of_logit(float logit) {
  union { float value; unsigned bits; } both = {logit + 0.0f};
  return logit != logit ? ~0u : both.bits ^ (both.bits >> 31 ? ~0u : 1u << 31);
}

static inline float logit_of_key(unsigned key) {
  union { unsigned bits; float value; } both = {key ^ (key >> 31 ? 1u << 31 : ~0u)};
  return both.value;
}

// 0 for a finite one.
static inline int flaw_of(float peak) {
  if (peak - peak == 0.0f) return 0;
  return peak != peak ? PICKED_NAN : peak > 0.0f ? PICKED_INFINITY : PICKED_MINUS_INFINITY;
}

static inline Amount weight_of(unsigned key, float peak, float temperature) {
  return (Amount)(long long)(expf((logit_of_key(key) - peak) / temperature) * (float)(1ll << WEIGHT_BITS));
}

// From 1 to `total`.
static inline Amount share_of(Amount total, double share) {
  const Amount whole = (Amount)(share * (double)total);
  return whole < total ? whole + 1 : total;
}

static inline int shift_of(int digit) { return (DIGITS - 1 - digit) * DIGIT_BITS; }

// Negative for a key that the search has ruled out. The highest keys have the first bin.
static inline int bin_of(unsigned key, Search search, int digit) {
  const bool is_open = key >= search.floor && !((key ^ search.digits) >> shift_of(digit) >> DIGIT_BITS);
  return is_open ? (int)(~key >> shift_of(digit) & (digit ? BINS - 1 : BINS / 2 - 1)) : -1;
}

// `wanted` is what the bins before this one have not made up.
static inline Search narrowed(Search search, int digit, int bin, Amount wanted) {
  search.digits |= (unsigned)((digit ? BINS : BINS / 2) - 1 - bin) << shift_of(digit);
  search.wanted = wanted;
  if (digit == DIGITS - 1) search.floor = search.digits, search.digits = 0;
  return search;
}
