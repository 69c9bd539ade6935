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

int check_cpu(void) {
  // In a virtual machine each question takes tens of microseconds.
  static _Atomic bool passed;
  if (passed) return TK_OK;
  char missing[768] = "";
  for (int i = 0; i < PROGRAM.feature_count; ++i) {
    const size_t length = strlen(missing);
    if (!has_feature(PROGRAM.features + i))
      snprintf(missing + length, sizeof missing - length, "%s, ", PROGRAM.features[i].name);
  }
  if ((passed = !*missing)) return TK_OK;
  return refuse(TK_WRONG_HARDWARE, "The library is for %s and uses %swhich this CPU lacks.",
                PROGRAM.cpu, missing);
}
