// A block owns a segment of one target row, and adds in order the rows whose index selects it. Its
// threads first test many indices at once, since most rows of an embedding are never selected.
template <int THREADS>
INLINE void scatter_add(float* target, const float* rows, const int* indices, int count,
                        int width) {
  const int thread = threadIdx.x;
  const int stretches = (width + THREADS - 1) / THREADS;
  const int row = blockIdx.x / stretches;
  const int column = blockIdx.x % stretches * THREADS + thread;

  float sum = 0.0f;
  for (int first = 0; first < count; first += THREADS) {
    const bool named = __syncthreads_or(first + thread < count && indices[first + thread] == row);
    if (named && column < width) {
      for (int i = first; i < min(first + THREADS, count); ++i) {
        if (indices[i] == row) {
          sum += rows[i * width + column];
        }
      }
    }
  }
  if (column < width) {
    target[row * width + column] = sum;
  }
}
