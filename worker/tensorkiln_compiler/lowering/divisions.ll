; Division that rounds down, and its remainder. See divisions.py.
;
; A divisor of 0 counts as 1. Sizes are worked out before they are checked, and must not trap.

define i64 @tensorkiln_floordiv(i64 %a, i64 %divisor) {
  %is_zero = icmp eq i64 %divisor, 0
  %b = select i1 %is_zero, i64 1, i64 %divisor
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

define i64 @tensorkiln_floormod(i64 %a, i64 %divisor) {
  %is_zero = icmp eq i64 %divisor, 0
  %b = select i1 %is_zero, i64 1, i64 %divisor
  %remainder = srem i64 %a, %b
  %signs = xor i64 %remainder, %b
  %opposite = icmp slt i64 %signs, 0
  %inexact = icmp ne i64 %remainder, 0
  %rounded_up = and i1 %opposite, %inexact
  %correction = select i1 %rounded_up, i64 %b, i64 0
  %result = add i64 %remainder, %correction
  ret i64 %result
}
