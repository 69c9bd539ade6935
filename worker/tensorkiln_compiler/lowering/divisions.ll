; Divisions and remainders. See divisions.py.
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

; All ones. Since it is weak, LLVM cannot rely on that.
@tensorkiln_ones = weak hidden constant i64 -1

; The floor remainder by a power of two.
define i64 @tensorkiln_low_bits(i64 %a, i64 %b) {
  %ones = load i64, ptr @tensorkiln_ones
  %last = sub i64 %b, 1
  %mask = and i64 %last, %ones
  %result = and i64 %a, %mask
  ret i64 %result
}

; C's remainder.
define i64 @tensorkiln_rest(i64 %a, i64 %b) {
  %ones = load i64, ptr @tensorkiln_ones
  %rest = srem i64 %a, %b
  %result = and i64 %rest, %ones
  ret i64 %result
}
