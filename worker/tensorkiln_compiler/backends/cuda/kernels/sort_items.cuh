// An item is a key above its element's place, so no two are equal and their order is the stable one.

// NaN is above every number, and the two zeros are equal.
template <typename Bits>
INLINE Bits key_of_float(Bits bits, Bits infinity) {
  constexpr Bits SIGN = ~(~Bits(0) >> 1);
  const Bits size = bits & ~SIGN;
  return size > infinity ? ~Bits(0) : bits & SIGN ? SIGN - size : SIGN + size;
}
INLINE unsigned key_of(float value) { return key_of_float(__float_as_uint(value), 0x7f800000u); }
INLINE unsigned key_of(int value) { return unsigned(value) ^ 0x80000000u; }
INLINE unsigned key_of(unsigned value) { return value; }
INLINE uint64_t key_of(double value) { return key_of_float<uint64_t>(__double_as_longlong(value), 0x7ffull << 52); }
INLINE uint64_t key_of(int64_t value) { return uint64_t(value) ^ 1ull << 63; }
INLINE uint64_t key_of(uint64_t value) { return value; }

using Key = decltype(key_of(+Element{}));

struct alignas(2 * sizeof(Key)) Item {
  Key place, key;

  INLINE static Item of(Element value, unsigned place) { return {place, DESCENDING ? ~key_of(+value) : key_of(+value)}; }
  INLINE static Item last() { return {~Key(0), ~Key(0)}; }
  INLINE bool exists() const { return place != ~Key(0); }

  INLINE bool operator<(const Item& other) const {
    if constexpr (sizeof(Key) == 4) return (uint64_t(key) << 32 | place) < (uint64_t(other.key) << 32 | other.place);
    else return key < other.key || (key == other.key && place < other.place);
  }
};
