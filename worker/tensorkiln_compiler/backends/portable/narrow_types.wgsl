// What webgpu.py appends to a kernel. $name is a buffer, and $value is i32 or u32.
// == always
alias i8 = i32;
alias i16 = i32;
alias u8 = u32;
alias u16 = u32;
fn wrap_i8(x: i32) -> i32 { return extractBits(x, 0u, 8u); }
fn wrap_i16(x: i32) -> i32 { return extractBits(x, 0u, 16u); }
fn wrap_u8(x: i32) -> u32 { return u32(x & 0xff); }
fn wrap_u16(x: i32) -> u32 { return u32(x & 0xffff); }
// A constant may not be infinite, but a function's result is no constant.
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }
// == load packed
fn load_$name(i: i32) -> $value {
  let word = i / (32 / $bits);
  return extractBits(bitcast<$value>($read), u32(i % (32 / $bits)) * $bits, $bits);
}
// == store packed
// Other threads write the word's other elements.
fn store_$name(i: i32, x: $value) {
  let word = i / (32 / $bits);
  let offset = u32(i % (32 / $bits)) * $bits;
  atomicAnd(&$name[word], insertBits(0xffffffffu, 0u, offset, $bits));
  atomicOr(&$name[word], insertBits(0u, bitcast<u32>(x), offset, $bits));
}
