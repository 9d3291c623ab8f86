// Counters, and flags between blocks. Blocks run one at a time, so a flag that is not raised yet never will be.
#include "primitives/atomic.cuh"

#include "block.h"

void sennit::wait_for_flag(const int* flag, int value) {
  ENTER();
  if (*flag < value) emulator::fault("deadlock: waits for a flag to reach %d, but it is %d", value, *flag);
}

void sennit::store_unseen(int* place, int value) { *place = value; }
