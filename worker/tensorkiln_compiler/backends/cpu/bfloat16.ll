; Each sum plus the products of a pair of bfloat16. See tile.py.
;
; TVM holds bfloat16 as integers, and so cannot call these intrinsics itself.

define <16 x float> @tensorkiln_pairs_16(<16 x float> %sums, <16 x i32> %a, <16 x i32> %b) {
  %left = bitcast <16 x i32> %a to <32 x bfloat>
  %right = bitcast <16 x i32> %b to <32 x bfloat>
  %result = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
      <16 x float> %sums, <32 x bfloat> %left, <32 x bfloat> %right)
  ret <16 x float> %result
}

define <8 x float> @tensorkiln_pairs_8(<8 x float> %sums, <8 x i32> %a, <8 x i32> %b) {
  %left = bitcast <8 x i32> %a to <16 x bfloat>
  %right = bitcast <8 x i32> %b to <16 x bfloat>
  %result = call <8 x float> @llvm.x86.avx512bf16.dpbf16ps.256(
      <8 x float> %sums, <16 x bfloat> %left, <16 x bfloat> %right)
  ret <8 x float> %result
}

define <4 x float> @tensorkiln_pairs_4(<4 x float> %sums, <4 x i32> %a, <4 x i32> %b) {
  %left = bitcast <4 x i32> %a to <8 x bfloat>
  %right = bitcast <4 x i32> %b to <8 x bfloat>
  %result = call <4 x float> @llvm.aarch64.neon.bfdot.v4f32.v8bf16(
      <4 x float> %sums, <8 x bfloat> %left, <8 x bfloat> %right)
  ret <4 x float> %result
}
