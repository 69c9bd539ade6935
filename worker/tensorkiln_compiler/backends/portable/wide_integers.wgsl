// 64-bit integers as pairs of words: x is the low one and y the high. Appended by webgpu.py.
alias Wide = vec2<u32>;

fn wide_low(a: Wide) -> i32 { return bitcast<i32>(a.x); }
fn wide_from_signed(x: i32) -> Wide { return bitcast<Wide>(vec2(x, x >> 31u)); }
fn wide_from_unsigned(x: u32) -> Wide { return Wide(x, 0u); }

fn wide_and(a: Wide, b: Wide) -> Wide { return a & b; }
fn wide_or(a: Wide, b: Wide) -> Wide { return a | b; }
fn wide_xor(a: Wide, b: Wide) -> Wide { return a ^ b; }
fn wide_add(a: Wide, b: Wide) -> Wide { return Wide(a.x + b.x, a.y + b.y + u32(a.x + b.x < a.x)); }
fn wide_sub(a: Wide, b: Wide) -> Wide { return Wide(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }
fn wide_is_negative(a: Wide) -> bool { return bitcast<i32>(a.y) < 0; }
fn wide_negated_if(a: Wide, negate: bool) -> Wide { return select(a, wide_sub(Wide(), a), negate); }
fn wide_abs(a: Wide) -> Wide { return wide_negated_if(a, wide_is_negative(a)); }

// WGSL gives only the low word of a product, so the high one is put together from 16-bit halves.
fn wide_mul(a: Wide, b: Wide) -> Wide {
  let lows = vec2(a.x, b.x) & vec2(0xffffu);
  let highs = vec2(a.x, b.x) >> vec2(16u);
  let first = highs.x * lows.y + ((lows.x * lows.y) >> 16u);
  let second = lows.x * highs.y + (first & 0xffffu);
  let carry = highs.x * highs.y + (first >> 16u) + (second >> 16u);
  return Wide(a.x * b.x, carry + a.x * b.y + a.y * b.x);
}

fn wide_eq(a: Wide, b: Wide) -> bool { return all(a == b); }
fn wide_ne(a: Wide, b: Wide) -> bool { return any(a != b); }
fn wide_lt_unsigned(a: Wide, b: Wide) -> bool { return select(a.y < b.y, a.x < b.x, a.y == b.y); }
fn wide_lt_signed(a: Wide, b: Wide) -> bool {
  return wide_lt_unsigned(a ^ Wide(0u, 0x80000000u), b ^ Wide(0u, 0x80000000u));
}
fn wide_le_unsigned(a: Wide, b: Wide) -> bool { return !wide_lt_unsigned(b, a); }
fn wide_le_signed(a: Wide, b: Wide) -> bool { return !wide_lt_signed(b, a); }
fn wide_min_unsigned(a: Wide, b: Wide) -> Wide { return select(b, a, wide_lt_unsigned(a, b)); }
fn wide_min_signed(a: Wide, b: Wide) -> Wide { return select(b, a, wide_lt_signed(a, b)); }
fn wide_max_unsigned(a: Wide, b: Wide) -> Wide { return select(a, b, wide_lt_unsigned(a, b)); }
fn wide_max_signed(a: Wide, b: Wide) -> Wide { return select(a, b, wide_lt_signed(a, b)); }

// The bits that change words move in two steps, as WGSL takes a shift by 32 for one by 0.
fn wide_shl(a: Wide, count: Wide) -> Wide {
  let n = count.x & 31u;
  let moved = Wide(a.x << n, (a.y << n) | ((a.x >> 1u) >> (31u - n)));
  return select(moved, Wide(0u, moved.x), count.x > 31u);
}
fn wide_shr_unsigned(a: Wide, count: Wide) -> Wide {
  let n = count.x & 31u;
  let moved = Wide((a.x >> n) | ((a.y << 1u) << (31u - n)), a.y >> n);
  return select(moved, Wide(moved.y, 0u), count.x > 31u);
}
fn wide_shr_signed(a: Wide, count: Wide) -> Wide {
  let sign = Wide(bitcast<u32>(bitcast<i32>(a.y) >> 31u));
  return wide_shr_unsigned(a ^ sign, count) ^ sign;
}

// Long division, unless both fit in a word, as sizes and subscripts do.
fn wide_div_unsigned(a: Wide, b: Wide) -> Wide {
  if ((a.y | b.y) == 0u) { return Wide(a.x / b.x, 0u); }
  var quotient = Wide();
  var rest = a;
  for (var bit = 63u; bit < 64u; bit--) {
    let place = Wide(bit, 0u);
    if (wide_le_unsigned(b, wide_shr_unsigned(rest, place))) {
      rest = wide_sub(rest, wide_shl(b, place));
      quotient |= wide_shl(Wide(1u, 0u), place);
    }
  }
  return quotient;
}
fn wide_div_signed(a: Wide, b: Wide) -> Wide {
  return wide_negated_if(wide_div_unsigned(wide_abs(a), wide_abs(b)), wide_is_negative(a ^ b));
}
fn wide_rem_unsigned(a: Wide, b: Wide) -> Wide { return wide_sub(a, wide_mul(wide_div_unsigned(a, b), b)); }
fn wide_rem_signed(a: Wide, b: Wide) -> Wide { return wide_sub(a, wide_mul(wide_div_signed(a, b), b)); }

fn wide_from_float(x: f32) -> Wide {
  let high = floor(abs(x) * 0x1p-32f);
  return wide_negated_if(Wide(u32(abs(x) - high * 0x1p32f), u32(high)), x < 0.0);
}

// The top 32 bits, the last of them set if any below is, round as the whole number does.
fn wide_to_float_unsigned(a: Wide) -> f32 {
  let dropped = Wide(32u - countLeadingZeros(a.y), 0u);
  let top = wide_shr_unsigned(a, dropped);
  return ldexp(f32(top.x | u32(wide_ne(wide_shl(top, dropped), a))), i32(dropped.x));
}
fn wide_to_float_signed(a: Wide) -> f32 {
  return wide_to_float_unsigned(wide_abs(a)) * select(1.0, -1.0, wide_is_negative(a));
}
