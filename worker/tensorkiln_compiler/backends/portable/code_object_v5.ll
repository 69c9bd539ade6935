; Linked into every AMD kernel. LLVM would write code object version 6, which needs ROCm 6.3.
!llvm.module.flags = !{!0}
!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}
