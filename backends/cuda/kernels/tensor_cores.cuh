// TF32 on the tensor cores of compute capability 8.0 and later: factors keep 10 bits of mantissa,
// and sums all 23. Include this after gemm.cuh.

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800

template <class T>
using TensorSums = Sums<T>;

#else

#ifdef __CUDA_ARCH__
INLINE unsigned to_tf32(float value) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// A warp adds the product of a 16x8 and an 8x8 matrix to a 16x8 one. Each lane holds a few elements.
INLINE void multiply_in_warp(const unsigned (&a)[4], const unsigned (&b)[2], float (&c)[4]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
#endif

// The warps form a grid of two columns, and each takes a strided set of the tile's fragments.
template <class T>
struct TensorSums {
  static constexpr int SPAN = 16 * T::THREADS / 64;  // the rows that all warps cover at once
  static constexpr int DOWN = T::ROWS / SPAN;
  static constexpr int ACROSS = T::COLUMNS / 16;
  static_assert(T::BAND_ROWS % SPAN == 0 && T::STEP % 8 == 0);

  int quad = threadIdx.x % 32 / 4;
  int member = threadIdx.x % 4;
  int row = threadIdx.x / 64 * 16 + quad;
  int column = threadIdx.x / 32 % 2 * 8;
  float values[DOWN][ACROSS][4] = {};

  INLINE void add(const Panel<T::STEP, T::ROWS>& left, const Panel<T::STEP, T::COLUMNS>& right) {
#pragma unroll
    for (int step = 0; step < T::STEP; step += 8) {
      const int k = step + member;
      unsigned a[DOWN][4];
#pragma unroll
      for (int i = 0; i < DOWN * 4; ++i) {
        a[i / 4][i % 4] = to_tf32(left.values[k + i % 4 / 2 * 4][row + i / 4 * SPAN + i % 2 * 8]);
      }
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) {
        const int n = column + 16 * j + quad;
        const unsigned b[2] = {to_tf32(right.values[k][n]), to_tf32(right.values[k + 4][n])};
#pragma unroll
        for (int i = 0; i < DOWN; ++i) {
          multiply_in_warp(a[i], b, values[i][j]);
        }
      }
    }
  }

  INLINE void put(int band, TileMemory<T>& memory) const {
#pragma unroll
    for (int i = 0; i < T::BAND_ROWS / SPAN; ++i) {
#pragma unroll
      for (int j = 0; j < ACROSS * 4; ++j) {
        memory.sums[row + i * SPAN + j % 4 / 2 * 8][column + j / 4 * 16 + 2 * member + j % 2] =
            values[band * (T::BAND_ROWS / SPAN) + i][j / 4][j % 4];
      }
    }
  }
};

#endif
