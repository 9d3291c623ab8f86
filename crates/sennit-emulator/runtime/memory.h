// Which addresses a kernel may touch.
#pragma once

#include "block.h"

namespace emulator {

constexpr uint32_t kMaxSharedBytes = 227 << 10;
constexpr uint32_t kSharedBase = 1024;  // the address of a block's first byte, as on an H100
constexpr uint8_t kPoison = 0xff;       // NaN in every float type

// The host's pointer to `bytes` at a shared address. Faults unless they are the block's and are aligned.
uint8_t* shared_pointer(const char* what, uint32_t address, uint32_t bytes, uint32_t alignment);

// Faults unless the bytes lie in one allocation.
void check_global(const char* what, uintptr_t address, size_t bytes);

// The 128-byte swizzle: address bits 7 to 9 flip bits 4 to 6.
inline uint32_t swizzled(uint32_t address) { return address ^ (address >> 3 & 0x70); }

}  // namespace emulator
