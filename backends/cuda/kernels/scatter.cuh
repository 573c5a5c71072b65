// Adds rows into the target rows that their indices name, with no atomics. A stable merge sort
// brings equal indices together, and then each run of them is summed. `order` lists the rows.

// Each row finds its place in the merge of two sorted runs of `run` rows.
INLINE void merge_runs(int position, int count, int run, const int* indices, const int* order,
                       int* merged) {
  if (position >= count) {
    return;
  }
  const int row = order[position];
  const int key = indices[row];
  const int own = position & -run;
  const int other = min(own ^ run, count);
  int low = other;
  int high = other + min(run, count - other);
  while (low < high) {
    const int middle = low + (high - low) / 2;
    const int theirs = indices[order[middle]];
    if (theirs < key || (theirs == key && other < own)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  merged[(own & ~run) + (position - own) + (low - other)] = row;
}

// The first runs have one block's rows. Each row counts those that come before it.
INLINE void sort_block(int block, int count, const int* indices, int* order) {
  const int row = thread_number(block);
  if (row >= count) {
    return;
  }
  const int first = row - threadIdx.x;
  const int key = indices[row];
  int place = first;
#pragma unroll 8
  for (int other = first; other < min(first + int(blockDim.x), count); ++other) {
    place += indices[other] < key || (indices[other] == key && other < row);
  }
  order[place] = row;
}

// A frequent index would keep one thread adding for long. So each aligned chunk of the sorted rows
// that has only one index is summed beforehand.
template <int CHUNK>
struct SortedRows {
  const float* rows;
  const int* indices;
  const int* order;
  int count;
  Divisor width;

  INLINE int key(int position) const { return indices[order[position]]; }

  INLINE bool starts_uniform_chunk(int position) const {
    return position % CHUNK == 0 && position <= count - CHUNK &&
           key(position) == key(position + CHUNK - 1);
  }

  template <int LANES>
  INLINE Vector<float, LANES> read(int position, int column) const {
    return load<LANES>(rows + (order[position] * width.value + column));
  }
};

template <int LANES, int CHUNK>
INLINE void sum_chunks(int thread, const SortedRows<CHUNK>& sorted, float* chunks) {
  int chunk = thread * LANES;
  const int column = sorted.width.pop_remainder(chunk);
  if (chunk >= sorted.count / CHUNK || !sorted.starts_uniform_chunk(chunk * CHUNK)) {
    return;
  }
  Vector<float, LANES> sums = {};
#pragma unroll 8
  for (int i = 0; i < CHUNK; ++i) {
    sums += sorted.template read<LANES>(chunk * CHUNK + i, column);
  }
  store(chunks + thread * LANES, sums);
}

// The threads of the first row of each run sum it. `height` is the number of the target's rows.
template <int LANES, int CHUNK>
INLINE void sum_runs(int thread, const SortedRows<CHUNK>& sorted, const float* chunks,
                     float* target, int height) {
  int position = thread * LANES;
  const int column = sorted.width.pop_remainder(position);
  if (position >= sorted.count) {
    return;
  }
  const int key = sorted.key(position);
  if (unsigned(key) >= unsigned(height) || (position > 0 && sorted.key(position - 1) == key)) {
    return;
  }
  Vector<float, LANES> sums = {};
  while (position < sorted.count && sorted.key(position) == key) {
    if (sorted.starts_uniform_chunk(position)) {
      sums += load<LANES>(chunks + (position / CHUNK * sorted.width.value + column));
      position += CHUNK;
    } else {
      sums += sorted.template read<LANES>(position++, column);
    }
  }
  store(target + (key * sorted.width.value + column), sums);
}
