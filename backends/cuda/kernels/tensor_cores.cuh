// Multiplies on the tensor cores of compute capability 8.0 and later, with sums in float32. Factors
// that are stored as float count as TF32. Include this after gemm.cuh.

// A tensor core ignores the lowest 13 bits of a TF32 factor, which would shrink every product.
// This factor adds the mean loss, so the error has no bias and is at most 0.73 of the last place.
// It takes one instruction where `cvt.rna` takes several. Unlike adding to the bits it keeps NaN,
// and a number that TF32 holds exactly stays as it is.
constexpr float TF32_ROUNDING = 1.0003522f;

// A warp's fragments of one side. `words[slot][half]` is what lane 4g + t holds of the `slot`-th 8
// outer indices: the g-th of them, and word t + 4 * half of 8 along the depth.
template <class P, int SLOTS, bool IS_LEFT>
struct Fragments {
  using T = typename P::Element;
  static constexpr int HALF = 16 / sizeof(T);  // in elements
  // `ldmatrix` transposes only 16-bit elements. So floats that do not run along the depth are read
  // as vectors, which deals the outer indices out in runs of 4.
  static constexpr bool READS_RUNS = !P::ALONG_DEPTH && sizeof(T) == 4;

  // Of the four matrices of one `ldmatrix`, which slot and half the `matrix`-th is. This is the
  // order in which the multiplication wants its registers.
  static INLINE int slot_of(int matrix) { return IS_LEFT ? matrix % 2 : matrix / 2; }
  static INLINE int half_of(int matrix) { return IS_LEFT ? matrix / 2 : matrix % 2; }

  static INLINE int first_place(int outer) {
    const int lane = threadIdx.x % 32;
    if constexpr (READS_RUNS) {
      return P::place(outer + lane / 4 * 4, lane % 4);
    } else {
      outer += 8 * slot_of(lane / 8);
      const int depth = HALF * half_of(lane / 8);
      return P::ALONG_DEPTH ? P::place(outer + lane % 8, depth) : P::place(outer, depth + lane % 8);
    }
  }

  unsigned words[SLOTS][2];

  INLINE Fragments(const char* panel, int place, int depth) {
#pragma unroll
    for (int i = 0; i < SLOTS / 2; ++i) {
      if constexpr (READS_RUNS) {
        const int at = P::moved(place, i / 2 * 32, depth + i % 2 * HALF);
        const Vector<float, 4> run = load<4>(reinterpret_cast<const float*>(panel + at));
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          words[i / 2 * 4 + j][i % 2] = rounded(__float_as_uint(run.at[j]));
        }
      } else {
        unsigned matrices[4];
        load_matrices<!P::ALONG_DEPTH>(panel + P::moved(place, 16 * i, depth), matrices);
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          words[2 * i + slot_of(j)][half_of(j)] = rounded(matrices[j]);
        }
      }
    }
  }

  static INLINE unsigned rounded(unsigned word) {
    return sizeof(T) == 4 ? __float_as_uint(__uint_as_float(word) * TF32_ROUNDING) : word;
  }
};

template <class T, class Left, class Right>
struct TensorSums {
  using A = Fragments<Left, T::WARP_ROWS / 8, true>;
  using B = Fragments<Right, T::WARP_COLUMNS / 8, false>;
  static constexpr int ROW_RUN = A::READS_RUNS ? 4 : 1;
  static constexpr int COLUMN_RUN = B::READS_RUNS ? 8 : 2;
  static_assert(T::WARP_COLUMNS % 32 == 0);

  int left_place = A::first_place(T::first_row());
  int right_place = B::first_place(T::first_column());
  float values[T::DOWN][T::ACROSS] = {};

  // Which of a lane's columns the first or second of its two in the fragment `slot` is.
  static INLINE int column(int slot, int second) {
    return B::READS_RUNS ? slot / 4 * 8 + 4 * second + slot % 4 : 2 * slot + second;
  }

  INLINE void add(const char* left, const char* right) {
#pragma unroll
    for (int depth = 0; depth < Left::STEP; depth += 2 * A::HALF) {
      const A a(left, left_place, depth);
      const B b(right, right_place, depth);
#pragma unroll
      for (int i = 0; i < T::DOWN; i += 2) {
        const unsigned rows[4] = {a.words[i][0], a.words[i + 1][0], a.words[i][1],
                                  a.words[i + 1][1]};
#pragma unroll
        for (int j = 0; j < T::WARP_COLUMNS / 8; ++j) {
          float sums[4];
#pragma unroll
          for (int n = 0; n < 4; ++n) {
            sums[n] = values[i + n / 2][column(j, n % 2)];
          }
          multiply_in_warp<sizeof(typename Left::Element) == 2>(rows, b.words[j], sums);
#pragma unroll
          for (int n = 0; n < 4; ++n) {
            values[i + n / 2][column(j, n % 2)] = sums[n];
          }
        }
      }
    }
  }
};
