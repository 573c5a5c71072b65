// GEMM for Matmul, Convolve and both gradients of a convolution.

struct Sizes {
  int groups;
  int rows;
  int columns;  // of each group
  int depth;
  int splits;
  int split_depth;

  INLINE int begin(int split) const { return split * split_depth; }
  INLINE int end(int split) const { return min(begin(split) + split_depth, depth); }
};

// The sums of a block, and of each of its warps. A warp's lanes form 8 rows of 4, and each lane has
// the sums of DOWN rows and ACROSS columns.
template <int ROWS_, int COLUMNS_, int WARP_ROWS_, int WARP_COLUMNS_>
struct Tile {
  static constexpr int ROWS = ROWS_;
  static constexpr int COLUMNS = COLUMNS_;
  static constexpr int WARP_ROWS = WARP_ROWS_;
  static constexpr int WARP_COLUMNS = WARP_COLUMNS_;
  static constexpr int WARPS_DOWN = ROWS / WARP_ROWS;
  static constexpr int WARPS_ACROSS = COLUMNS / WARP_COLUMNS;
  static constexpr int THREADS = 32 * WARPS_DOWN * WARPS_ACROSS;
  static constexpr int DOWN = WARP_ROWS / 8;
  static constexpr int ACROSS = WARP_COLUMNS / 4;
  static_assert(WARP_ROWS % 32 == 0 && WARP_COLUMNS % 16 == 0);

  static INLINE int warp_down() { return threadIdx.x / 32 / WARPS_ACROSS; }
  static INLINE int first_row() { return warp_down() * WARP_ROWS; }
  static INLINE int first_column() { return threadIdx.x / 32 % WARPS_ACROSS * WARP_COLUMNS; }
  static INLINE int lane_down() { return threadIdx.x % 32 / 4; }
  static INLINE int lane_across() { return threadIdx.x % 4; }
};

// Each of LANES lanes takes RUN successive indices in turn. This is the `slot`-th index of `lane`.
template <int LANES, int RUN>
INLINE int dealt(int lane, int slot) {
  return slot / RUN * (LANES * RUN) + lane * RUN + slot % RUN;
}

// Multiplies in float32. Every read of a panel takes 16 bytes: four depths, or four outer indices.
template <class T, class Left, class Right>
struct FloatSums {
  static constexpr int ROW_RUN = Left::ALONG_DEPTH ? 1 : 4;
  static constexpr int COLUMN_RUN = Right::ALONG_DEPTH ? 1 : 4;

  int left_place = Left::place(T::first_row() + T::lane_down() * ROW_RUN, 0);
  int right_place = Right::place(T::first_column() + T::lane_across() * COLUMN_RUN, 0);
  float values[T::DOWN][T::ACROSS] = {};

  template <class P, int LANES, int SLOTS>
  static INLINE void read(const char* panel, int place, int depth, float (&into)[SLOTS][4]) {
#pragma unroll
    for (int i = 0; i < SLOTS; ++i) {
      const int at = P::ALONG_DEPTH ? P::moved(place, i * LANES, depth)
                                    : P::moved(place, i / 4 * 4 * LANES, depth + i % 4);
      const Vector<float, 4> quad = load<4>(reinterpret_cast<const float*>(panel + at));
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        (P::ALONG_DEPTH ? into[i][j] : into[i / 4 * 4 + j][i % 4]) = quad.at[j];
      }
    }
  }

  INLINE void add(const char* left, const char* right) {
#pragma unroll
    for (int depth = 0; depth < Left::STEP; depth += 4) {
      float a[T::DOWN][4];
      float b[T::ACROSS][4];
      read<Left, 8>(left, left_place, depth, a);
      read<Right, 4>(right, right_place, depth, b);
#pragma unroll
      for (int k = 0; k < 4; ++k) {
#pragma unroll
        for (int i = 0; i < T::DOWN; ++i) {
#pragma unroll
          for (int j = 0; j < T::ACROSS; ++j) {
            values[i][j] = __fmaf_rn(a[i][k], b[j][k], values[i][j]);
          }
        }
      }
    }
  }
};

// The sums leave through shared memory, 32 rows of each warp at a time. Stores then coalesce
// whatever the count of channels, and the code holds the epilogue a few times, not for each sum.
template <class T, class Sums>
struct Band {
  static constexpr int ROWS = 32 * T::WARPS_DOWN;
  static constexpr int RUN = Sums::COLUMN_RUN < 4 ? Sums::COLUMN_RUN : 4;
  // The padding makes the rows that are written at once fall into different banks.
  static constexpr int STRIDE = T::COLUMNS + (Sums::COLUMN_RUN == 8 ? 4 : 4 * RUN);

  float values[ROWS][STRIDE];

  INLINE void put(const Sums& sums, int band) {
#pragma unroll
    for (int i = 0; i < T::DOWN; ++i) {
      if (i / 4 == band) {
        float* const line = values[32 * T::warp_down() + i % 4 * 8 + T::lane_down()];
#pragma unroll
        for (int j = 0; j < T::ACROSS; j += RUN) {
          Vector<float, RUN> run;
#pragma unroll
          for (int lane = 0; lane < RUN; ++lane) {
            run.at[lane] = sums.values[i][j + lane];
          }
          store(line + T::first_column() + dealt<4, Sums::COLUMN_RUN>(T::lane_across(), j), run);
        }
      }
    }
  }

  // The row of the tile that a line of `values` holds.
  static INLINE int row(unsigned line, int band) {
    return line / 32 * T::WARP_ROWS + 32 * band + dealt<8, Sums::ROW_RUN>(line % 8, line % 32 / 8);
  }
};

// How an operand lies in global memory.
template <bool ALONG_DEPTH_, bool IS_WIDE_>
struct Layout {
  static constexpr bool ALONG_DEPTH = ALONG_DEPTH_;
  static constexpr bool IS_WIDE = IS_WIDE_;
};

// The copies of two steps are under way while a third is multiplied. That takes 48 KiB for the
// largest tile, which is all the shared memory that a kernel gets without asking.
constexpr int STAGES = HAS_ASYNC_COPIES ? 3 : 2;

template <class T, template <class, class, class> class Method, class LeftLayout, class RightLayout,
          int LANES, class Left, class Right, class Target, class Epilogue>
INLINE void multiply_tiled(const Sizes& sizes, const Left& left, const Right& right,
                           float* partials, const Target& output, Epilogue epilogue) {
  using LeftPanel = Panel<typename Left::Element, T::ROWS, LeftLayout::ALONG_DEPTH>;
  using RightPanel = Panel<typename Right::Element, T::COLUMNS, RightLayout::ALONG_DEPTH>;
  using Sums = Method<T, LeftPanel, RightPanel>;
  constexpr int STEP = LeftPanel::STEP;
  constexpr int STAGE_BYTES = LeftPanel::BYTES + RightPanel::BYTES;
  union alignas(128) Memory {
    char stages[STAGES * STAGE_BYTES];
    Band<T, Sums> band;
  };
  __shared__ Memory memory;

  // Blocks that run together share their rows, which then come from the cache.
  const unsigned tiles_across = (sizes.columns + T::COLUMNS - 1) / T::COLUMNS;
  const unsigned tiles_down = (sizes.rows + T::ROWS - 1) / T::ROWS;
  const unsigned tile = blockIdx.x % (tiles_across * tiles_down);
  const unsigned layer = blockIdx.x / (tiles_across * tiles_down);
  const int first_column = tile % tiles_across * T::COLUMNS;
  const int first_row = tile / tiles_across * T::ROWS;
  const int group = layer % sizes.groups;
  const int split = layer / sizes.groups;

  Loader<Left, LeftPanel, T::THREADS, LeftLayout::IS_WIDE> rows(left, group, first_row, sizes.rows);
  Loader<Right, RightPanel, T::THREADS, RightLayout::IS_WIDE> columns(right, group, first_column,
                                                                      sizes.columns);
  const int end = sizes.end(split);
  const auto fetch = [&](int stage, int depth) {
    rows.fetch(left, memory.stages + stage, depth, end);
    columns.fetch(right, memory.stages + stage + LeftPanel::BYTES, depth, end);
    if constexpr (HAS_ASYNC_COPIES) {
      commit_copies();
    }
  };
  const auto put = [&](int stage) {
    rows.put(memory.stages + stage);
    columns.put(memory.stages + stage + LeftPanel::BYTES);
  };

#pragma unroll 1
  for (int ahead = 0; ahead < STAGES - 1; ++ahead) {
    fetch(ahead * STAGE_BYTES, sizes.begin(split) + ahead * STEP);
    put(ahead * STAGE_BYTES);
  }
  Sums sums;
  int stage = 0;
  int spare = (STAGES - 1) * STAGE_BYTES;
#pragma unroll 1
  for (int depth = sizes.begin(split); depth < end; depth += STEP) {
    if constexpr (HAS_ASYNC_COPIES) {
      wait_for_copies<STAGES - 2>();
    }
    __syncthreads();  // This stage is complete, and everyone has left the spare one.
    fetch(spare, depth + (STAGES - 1) * STEP);
    sums.add(memory.stages + stage, memory.stages + stage + LeftPanel::BYTES);
    put(spare);
    spare = stage;
    stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
  }
  if constexpr (HAS_ASYNC_COPIES) {
    wait_for_copies<0>();
  }

  // A thread loads the epilogue's operands for a batch of vectors before it stores any, so that the
  // loads overlap. Past the edges it computes the last vector again.
  constexpr int IN_ROW = T::COLUMNS / LANES;
  constexpr int BATCH = 4;
#pragma unroll 1
  for (int band = 0; band < T::WARP_ROWS / 32; ++band) {
    __syncthreads();
    memory.band.put(sums, band);
    __syncthreads();
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < memory.band.ROWS * IN_ROW;
         first += BATCH * T::THREADS) {
      Vector<float, LANES> results[BATCH];
      int lines[BATCH];
      int places[BATCH];
      bool exists[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const unsigned index = first + i * T::THREADS;
        const int row = first_row + memory.band.row(index / IN_ROW, band);
        const int column = first_column + index % IN_ROW * LANES;
        results[i] = load<LANES>(&memory.band.values[index / IN_ROW][index % IN_ROW * LANES]);
        exists[i] = row < sizes.rows && column < sizes.columns;
        lines[i] = min(row, sizes.rows - 1);
        places[i] = min(column, sizes.columns - LANES);
      }
      if (sizes.splits > 1) {
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          if (exists[i]) {
            const int line = layer * sizes.rows + lines[i];
            store(partials + (line * sizes.columns + places[i]), results[i]);
          }
        }
        continue;
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        lines[i] = output.line(lines[i]);
        results[i] = epilogue(results[i], lines[i], output.channel(group, places[i]));
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        if (exists[i]) {
          store(output.address(group, lines[i], places[i]), results[i]);
        }
      }
    }
  }
}
