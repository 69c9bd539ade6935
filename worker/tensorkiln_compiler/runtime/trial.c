// Lets the tuner run a library's one kernel with the threads and memory that a model would have.

#include "support/support.h"

Packed __tvm_ffi_main;

static Team team;
static bool has_team;

// (the kernel's arguments...)
PACKED(tensorkiln_trial) {
  if (!has_team && team_create(&team, 0)) return fail(last_error.message);
  has_team = true;
  if (team_enter(&team)) return fail(last_error.message);
  const int failed = __tvm_ffi_main(self, arguments, count, result);
  team_leave();
  return failed ? fail(last_error.message) : 0;
}

// (): gives back the memory, since TVM never unloads a library.
PACKED(tensorkiln_end_trial) {
  if (has_team) team_destroy(&team);
  has_team = false;
  return 0;
}
