; Division that rounds down, and its remainder. See divisions.py.

define i64 @tensorkiln_floordiv(i64 %a, i64 %b) {
  %quotient = sdiv i64 %a, %b
  %remainder = srem i64 %a, %b
  %signs = xor i64 %remainder, %b
  %opposite = icmp slt i64 %signs, 0
  %inexact = icmp ne i64 %remainder, 0
  %rounded_up = and i1 %opposite, %inexact
  %correction = sext i1 %rounded_up to i64
  %result = add i64 %quotient, %correction
  ret i64 %result
}

define i64 @tensorkiln_floormod(i64 %a, i64 %b) {
  %remainder = srem i64 %a, %b
  %signs = xor i64 %remainder, %b
  %opposite = icmp slt i64 %signs, 0
  %inexact = icmp ne i64 %remainder, 0
  %rounded_up = and i1 %opposite, %inexact
  %correction = select i1 %rounded_up, i64 %b, i64 0
  %result = add i64 %remainder, %correction
  ret i64 %result
}
