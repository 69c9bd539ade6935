// Asks the CPU for each feature that the kernels may use. This file uses none of them.

#include "entry.h"

#ifdef __x86_64__
#include <cpuid.h>

static bool has_feature(const Feature* feature) {
  unsigned words[4], saved = 0, unused;
  __cpuid(1, words[0], words[1], words[2], words[3]);
  if (words[2] & bit_OSXSAVE) __asm__("xgetbv" : "=a"(saved), "=d"(unused) : "c"(0));
  return (saved & feature->saved) == feature->saved &&
         __get_cpuid_count(feature->leaf, feature->subleaf, words, words + 1, words + 2, words + 3) &&
         words[feature->word] & feature->mask;
}
#else
#include <sys/auxv.h>

static bool has_feature(const Feature* feature) { return getauxval(feature->leaf) & feature->mask; }
#endif

// How many of the library's levels this CPU can run. If none, `missing` says why.
static int count_levels(char* missing, size_t room) {
  int count = PROGRAM.level_count;
  for (const Feature* each = PROGRAM.features; each < PROGRAM.features + PROGRAM.feature_count; ++each) {
    if (has_feature(each)) continue;
    const size_t length = strlen(missing);
    if (!each->level) snprintf(missing + length, room - length, "%s, ", each->name);
    if (each->level < count) count = each->level;
  }
  return count;
}

int choose_kernels(int newest, const Kernel** kernels) {
  // In a virtual machine each question takes tens of microseconds.
  static _Atomic int usable;
  char missing[768] = "";
  if (!usable && !(usable = count_levels(missing, sizeof missing)))
    return refuse(TK_WRONG_HARDWARE, "The library is for %s and uses %swhich this CPU lacks.",
                  PROGRAM.cpu, missing);
  *kernels = PROGRAM.kernels + PROGRAM.kernel_count * ((newest > 0 && newest < usable ? newest : usable) - 1);
  return TK_OK;
}
