; A template for each number of lanes. See remainders.py.
;
; A quotient below 2^22 is off by less than one. The rest is then smaller than the divisor, and a fused
; product gives it exactly.

define $given @tensorkiln_fmod$n($given %first, $given %second) {
  %x = bitcast $given %first to <$n x float>
  %y = bitcast $given %second to <$n x float>
  %x_size = call <$n x float> @llvm.fabs.v${n}f32(<$n x float> %x)
  %y_size = call <$n x float> @llvm.fabs.v${n}f32(<$n x float> %y)
  %ratio = fdiv <$n x float> %x_size, %y_size
  ; Adding 2^23 rounds to a whole number.
  %raised = fadd <$n x float> %ratio, splat (float 8388608.0)
  %negated = fsub <$n x float> splat (float 8388608.0), %raised
  %rest = call <$n x float> @llvm.fma.v${n}f32(<$n x float> %negated, <$n x float> %y_size, <$n x float> %x_size)
  %is_small = fcmp olt <$n x float> %ratio, splat (float 4194304.0)
  %is_number = fcmp ord <$n x float> %rest, %rest
  %is_exact = and <$n x i1> %is_small, %is_number
  %are_exact = call i1 @llvm.vector.reduce.and.v${n}i1(<$n x i1> %is_exact)
  br i1 %are_exact, label %usual, label %rare
usual:
  %is_over = fcmp olt <$n x float> %rest, zeroinitializer
  %back = fadd <$n x float> %rest, %y_size
  %size = select <$n x i1> %is_over, <$n x float> %back, <$n x float> %rest
  %signed = call <$n x float> @llvm.copysign.v${n}f32(<$n x float> %size, <$n x float> %x)
  %result = bitcast <$n x float> %signed to $given
  ret $given %result
rare:
  %of_libm = frem $given %first, %second
  ret $given %of_libm
}
