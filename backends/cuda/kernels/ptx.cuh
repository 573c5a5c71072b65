// Every instruction that is written in PTX. All need compute capability 8.0, so each caller has
// another way for older cards, or is not chosen there. Only NVRTC sees these definitions: the
// emulator has twins of them.

#ifdef __CUDACC_RTC__

INLINE unsigned shared_address(const void* pointer) {
  return unsigned(__cvta_generic_to_shared(pointer));
}

// Rounds to the nearest, and ties to even.
INLINE unsigned short bfloat16_bits(float value) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Starts a copy from global to shared memory. Unless `inside`, it reads nothing and writes zeros.
template <int BYTES>
INLINE void start_copy(void* target, const void* source, bool inside) {
  static_assert(BYTES == 4 || BYTES == 16);
  const unsigned address = shared_address(target);
  if constexpr (BYTES == 16) {
    asm volatile(
        "{ .reg .pred ignores; setp.eq.b32 ignores, %2, 0;"
        "  cp.async.cg.shared.global [%0], [%1], 16, ignores; }"
        :
        : "r"(address), "l"(__cvta_generic_to_global(source)), "r"(int(inside))
        : "memory");
  } else {
    asm volatile(
        "{ .reg .pred ignores; setp.eq.b32 ignores, %2, 0;"
        "  cp.async.ca.shared.global [%0], [%1], 4, ignores; }"
        :
        : "r"(address), "l"(__cvta_generic_to_global(source)), "r"(int(inside))
        : "memory");
  }
}

// Makes a group of the copies that this thread has started since the last group.
INLINE void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's groups but the latest PENDING. Other threads then need a barrier.
template <int PENDING>
INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// A warp loads four matrices of 8 lines of 16 bytes. Lane 8m + r names line r of matrix m.
// Lane 4r + w gets word w of line r of each. With TRANSPOSES, a matrix counts as 8x8 halves of
// words, and is transposed first.
template <bool TRANSPOSES>
INLINE void load_matrices(const void* line, unsigned (&words)[4]) {
  if constexpr (TRANSPOSES) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(line))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(shared_address(line))
                 : "memory");
  }
}

// A warp adds a product to a 16x8 matrix. The depth is 8 words, of one TF32 or two bfloat16 each.
// Lane 4g + t holds, as (row or column, word) or (row, column):
//   a: (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4)
//   b: (g, t), (g, t + 4)
//   c: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
template <bool IS_BFLOAT16>
INLINE void multiply_in_warp(const unsigned (&a)[4], const unsigned (&b)[2], float (&c)[4]) {
  if constexpr (IS_BFLOAT16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
}

#endif
