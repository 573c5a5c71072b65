// GEMM for Matmul, Convolve and both gradients of a convolution.
//
// Each operand is a Source, which finds an element from an outer index (the row of the left side,
// or the column of the right) and a depth. The two are resolved separately, so that a thread
// computes its outer indices once, and one depth for each step.

struct Sizes {
  int groups;
  int rows;
  int columns;  // of each group
  int depth;
  int splits;
  int split_depth;

  INLINE int channels() const { return groups * columns; }
  INLINE int begin(int split) const { return split * split_depth; }
  INLINE int end(int split) const { return min(begin(split) + split_depth, depth); }
};

struct Matrix {
  const float* data;
  int group_stride;
  int outer_stride;
  int depth_stride;
  int along_depth;  // whether memory runs along the depth

  using Location = int;
  INLINE Location outer(int index, int group) const {
    return group * group_stride + index * outer_stride;
  }
  INLINE Location depth(int index) const { return index * depth_stride; }
  INLINE float load(Location first, Location second) const { return data[first + second]; }
};

// Splits a flat index into (image, position on each axis, channel). A grid of output pixels has one
// channel, and a grid of window taps has one image.
template <int RANK>
struct Grid {
  Divisor channels;
  Divisor counts[RANK];
  int start[RANK];
  int step[RANK];
};

// The windows of a channels-last image, as a matrix that is never written out.
template <int RANK>
struct Patches {
  const float* data;
  int size[RANK];
  int channels;
  int group_channels;
  Grid<RANK> outer_grid;
  Grid<RANK> depth_grid;
  int along_depth;

  // The sum of a pixel's location and a tap's is an image element, or lies in the padding.
  struct Location {
    int offset;
    int at[RANK];
  };

  INLINE Location outer(int index, int group) const {
    Location location = locate(outer_grid, index);
    location.offset += group * group_channels;
    return location;
  }

  INLINE Location depth(int index) const { return locate(depth_grid, index); }

  INLINE float load(const Location& first, const Location& second) const {
    bool inside = true;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      // A negative index becomes huge as an unsigned number, so one comparison checks both ends.
      inside &= unsigned(first.at[axis] + second.at[axis]) < unsigned(size[axis]);
    }
    return inside ? data[first.offset + second.offset] : 0.0f;
  }

  INLINE Location locate(const Grid<RANK>& grid, int index) const {
    Location location;
    location.offset = grid.channels.pop_remainder(index);
    int stride = channels;
#pragma unroll
    for (int axis = RANK - 1; axis >= 0; --axis) {
      const int position = grid.counts[axis].pop_remainder(index);
      location.at[axis] = grid.start[axis] + position * grid.step[axis];
      location.offset += location.at[axis] * stride;
      stride *= size[axis];
    }
    location.offset += index * stride;
    return location;
  }
};

template <class Store>
INLINE void store_sum(const Sizes& sizes, float* partials, Store store, int split, int row,
                    int channel, float sum) {
  if (sizes.splits > 1) {
    partials[(split * sizes.rows + row) * sizes.channels() + channel] = sum;
  } else {
    store(row, channel, sum);
  }
}

template <class Store>
INLINE void add_partials(int block, const Sizes& sizes, const float* partials, Store store) {
  const int index = thread_number(block);
  const int count = sizes.rows * sizes.channels();
  if (index < count) {
    float sum = 0.0f;
#pragma unroll 8
    for (int split = 0; split < sizes.splits; ++split) {
      sum += partials[split * count + index];
    }
    store(index / sizes.channels(), index % sizes.channels(), sum);
  }
}

// A thread for each sum, for groups of very few columns. Neighbouring threads take neighbouring
// groups, whose channels are neighbours in memory.
template <class Left, class Store>
INLINE void multiply_thin(const Sizes& sizes, const Left& left, const Matrix& right,
                          float* partials, Store store) {
  const int split = blockIdx.x % sizes.splits;
  const int index = blockIdx.x / sizes.splits * blockDim.x + threadIdx.x;
  const int row = index / sizes.channels();
  const int channel = index % sizes.channels();
  if (row < sizes.rows) {
    const int group = channel / sizes.columns;
    const auto left_location = left.outer(row, group);
    const auto right_location = right.outer(channel % sizes.columns, group);
    float sum = 0.0f;
    for (int k = sizes.begin(split); k < sizes.end(split); ++k) {
      sum += left.load(left_location, left.depth(k)) * right.load(right_location, right.depth(k));
    }
    store_sum(sizes, partials, store, split, row, channel, sum);
  }
}

// A thread's rows and columns come in quads, one float4 each. Its quads lie a whole band apart, so
// that the threads of a warp read one unbroken run of shared memory.
template <int ROWS_, int COLUMNS_, int THREAD_ROWS_, int THREAD_COLUMNS_, int STEP_>
struct Tile {
  static constexpr int ROWS = ROWS_;
  static constexpr int COLUMNS = COLUMNS_;
  static constexpr int THREAD_ROWS = THREAD_ROWS_;
  static constexpr int THREAD_COLUMNS = THREAD_COLUMNS_;
  static constexpr int STEP = STEP_;
  static constexpr int THREADS_DOWN = ROWS / THREAD_ROWS;
  static constexpr int THREADS_ACROSS = COLUMNS / THREAD_COLUMNS;
  static constexpr int THREADS = THREADS_DOWN * THREADS_ACROSS;
  static constexpr int BAND_ROWS = 4 * THREADS_DOWN;
  static constexpr int BAND_COLUMNS = 4 * THREADS_ACROSS;
  static_assert(THREAD_ROWS % 4 == 0 && THREAD_COLUMNS % 4 == 0 && THREADS % COLUMNS == 0);
};

// One step of one side, in shared memory. The padding spreads a column over the banks.
template <int STEP, int WIDTH>
struct alignas(16) Panel {
  float values[STEP][WIDTH + 4];

  template <int COUNT>
  INLINE void read(int depth, int first, int band, float (&into)[COUNT]) const {
#pragma unroll
    for (int i = 0; i < COUNT; i += 4) {
      const float4 quad = *reinterpret_cast<const float4*>(&values[depth][first + i / 4 * band]);
      into[i] = quad.x;
      into[i + 1] = quad.y;
      into[i + 2] = quad.z;
      into[i + 3] = quad.w;
    }
  }
};

// Loads one thread's part of a panel: one depth at several outer indices. The part depends on the
// memory layout, so that a warp always reads whole sectors.
template <class Source, int STEP, int WIDTH, int THREADS>
struct Loader {
  static constexpr int SPACING = THREADS / STEP;
  static constexpr int COUNT = WIDTH / SPACING;

  int depth;
  int outer;
  typename Source::Location locations[COUNT];
  float values[COUNT];

  INLINE Loader(const Source& source, int group, int first, int limit) {
    depth = source.along_depth ? threadIdx.x % STEP : threadIdx.x / SPACING;
    outer = source.along_depth ? threadIdx.x / STEP : threadIdx.x % SPACING;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      // Past the edge the last one is read again. Those sums are never stored.
      locations[i] = source.outer(min(first + outer + i * SPACING, limit - 1), group);
    }
  }

  INLINE void fetch(const Source& source, int begin, int end) {
    const bool inside = begin + depth < end;
    const auto location = source.depth(inside ? begin + depth : 0);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      values[i] = inside ? source.load(locations[i], location) : 0.0f;
    }
  }

  INLINE void put(Panel<STEP, WIDTH>& panel) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      panel.values[depth][outer + i * SPACING] = values[i];
    }
  }
};

// The panels are double-buffered, so one barrier for each step is enough.
template <class T>
union TileMemory {
  struct {
    Panel<T::STEP, T::ROWS> left[2];
    Panel<T::STEP, T::COLUMNS> right[2];
  } panels;
  float sums[T::BAND_ROWS][T::COLUMNS];
};

// A thread's sums, in registers.
template <class T>
struct Sums {
  int row = threadIdx.x / T::THREADS_ACROSS * 4;
  int column = threadIdx.x % T::THREADS_ACROSS * 4;
  float values[T::THREAD_ROWS][T::THREAD_COLUMNS] = {};

  INLINE void add(const Panel<T::STEP, T::ROWS>& left, const Panel<T::STEP, T::COLUMNS>& right) {
#pragma unroll
    for (int k = 0; k < T::STEP; ++k) {
      float a[T::THREAD_ROWS];
      float b[T::THREAD_COLUMNS];
      left.read(k, row, T::BAND_ROWS, a);
      right.read(k, column, T::BAND_COLUMNS, b);
#pragma unroll
      for (int i = 0; i < T::THREAD_ROWS; ++i) {
#pragma unroll
        for (int j = 0; j < T::THREAD_COLUMNS; ++j) {
          values[i][j] += a[i] * b[j];
        }
      }
    }
  }

  INLINE void put(int band, TileMemory<T>& memory) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto& line = values[4 * band + i];
#pragma unroll
      for (int j = 0; j < T::THREAD_COLUMNS; j += 4) {
        float* quad = &memory.sums[row + i][column + j / 4 * T::BAND_COLUMNS];
        *reinterpret_cast<float4*>(quad) = float4{line[j], line[j + 1], line[j + 2], line[j + 3]};
      }
    }
  }
};

template <class T, template <class> class Accumulators, class Left, class Store>
INLINE void multiply_tiled(const Sizes& sizes, const Left& left, const Matrix& right,
                           float* partials, Store store) {
  __shared__ TileMemory<T> memory;

  // Blocks that run together share their rows, which then come from the cache.
  const unsigned tiles_across = (sizes.columns + T::COLUMNS - 1) / T::COLUMNS;
  const unsigned tiles_down = (sizes.rows + T::ROWS - 1) / T::ROWS;
  const unsigned tile = blockIdx.x % (tiles_across * tiles_down);
  const unsigned layer = blockIdx.x / (tiles_across * tiles_down);
  const int first_column = tile % tiles_across * T::COLUMNS;
  const int first_row = tile / tiles_across * T::ROWS;
  const int group = layer % sizes.groups;
  const int split = layer / sizes.groups;

  Loader<Left, T::STEP, T::ROWS, T::THREADS> rows(left, group, first_row, sizes.rows);
  Loader<Matrix, T::STEP, T::COLUMNS, T::THREADS> columns(right, group, first_column,
                                                          sizes.columns);
  Accumulators<T> sums;

  // The loads of the next step are under way while this step multiplies.
  const int end = sizes.end(split);
  rows.fetch(left, sizes.begin(split), end);
  columns.fetch(right, sizes.begin(split), end);
  for (int k = sizes.begin(split), side = 0; k < end; k += T::STEP, side ^= 1) {
    rows.put(memory.panels.left[side]);
    columns.put(memory.panels.right[side]);
    __syncthreads();
    rows.fetch(left, k + T::STEP, end);
    columns.fetch(right, k + T::STEP, end);
    sums.add(memory.panels.left[side], memory.panels.right[side]);
  }

  // The sums leave through shared memory. Stores then coalesce whatever the count of channels, and
  // the code holds the epilogue once for each band, not once for each sum.
  const int column = threadIdx.x % T::COLUMNS;
  const int channel = group * sizes.columns + first_column + column;
#pragma unroll
  for (int band = 0; band < T::THREAD_ROWS / 4; ++band) {
    __syncthreads();
    sums.put(band, memory);
    __syncthreads();
    const int top = first_row + band * T::BAND_ROWS;
    const int count = first_column + column < sizes.columns ? sizes.rows - top : 0;
#pragma unroll 1
    for (int row = threadIdx.x / T::COLUMNS; row < min(count, T::BAND_ROWS);
         row += T::THREADS / T::COLUMNS) {
      store_sum(sizes, partials, store, split, top + row, channel, memory.sums[row][column]);
    }
  }
}
