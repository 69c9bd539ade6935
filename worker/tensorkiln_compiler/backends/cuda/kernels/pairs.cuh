// A product whose epilogue takes each column with its partner, DISTANCE columns away.
//
// If GATED, the two make one column of the result. If TURNED, each makes its own. The epilogue gets a
// vector of the column's values, and then one of its partner's.

constexpr int SIDES = GATED || TURNED ? 2 : 1;
constexpr int RESULT_N = GATED ? N / 2 : N;

static_assert(SIDES == 1 || (N % (2 * DISTANCE) == 0 && DISTANCE % 16 == 0), "every column has its partner");

// The product's column for one of the result. Both may count from any multiple of 2 * DISTANCE.
INLINE constexpr int product_column(int column, int side) {
  return (GATED ? column / DISTANCE * 2 * DISTANCE + column % DISTANCE : column) ^ side * DISTANCE;
}
