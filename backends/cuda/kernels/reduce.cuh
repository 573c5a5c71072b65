// Reductions. They use no atomics, so the order of the additions depends only on the sizes.

INLINE float minus_infinity() {
  return __uint_as_float(0xff800000u);
}

struct Sum {
  float total;

  static INLINE Sum identity() { return {0.0f}; }
  static INLINE Sum of(float value, int) { return {value}; }
  INLINE void merge(Sum other) { total += other.total; }
  INLINE float result() const { return total; }
};

// NaN compares as false, so it never replaces anything.
struct Max {
  float largest;

  static INLINE Max identity() { return {minus_infinity()}; }
  static INLINE Max of(float value, int) { return {value}; }
  INLINE void merge(Max other) { largest = other.largest > largest ? other.largest : largest; }
  INLINE float result() const { return largest; }
};

struct ArgMax {
  float largest;
  int index;

  static INLINE ArgMax identity() { return {minus_infinity(), 0}; }
  static INLINE ArgMax of(float value, int index) { return {value, index}; }
  INLINE void merge(ArgMax other) {
    if (other.largest > largest || (other.largest == largest && other.index < index)) {
      *this = other;
    }
  }
  INLINE int result() const { return index; }
};

// Neighbouring threads should read neighbouring addresses. So where memory runs along a reduced
// axis, the threads that share an output are adjacent; otherwise they are interleaved.
struct Partition {
  int lanes;  // threads of a block for each output: a power of two
  int adjacent;
  int splits;  // blocks for each output
};

template <class Accumulator, int THREADS, class Kept, class Reduced, class Load, class Store>
INLINE void reduce(int block, const Kept& kept, const Reduced& reduced, Partition partition,
                   Load load, Store store) {
  __shared__ Accumulator partials[THREADS];

  const int thread = threadIdx.x;
  const int slots = THREADS / partition.lanes;
  const int lane = partition.adjacent ? thread % partition.lanes : thread / slots;
  const int slot = partition.adjacent ? thread / partition.lanes : thread % slots;
  const int split = block % partition.splits;
  const int output = block / partition.splits * slots + slot;
  const bool has_output = output < kept.count;
  const auto outer = kept.coordinates(output);

  Accumulator mine = Accumulator::identity();
  if (has_output) {
    const int step = partition.splits * partition.lanes;
#pragma unroll 2
    for (int index = split * partition.lanes + lane; index < reduced.count; index += step) {
      mine.merge(Accumulator::of(load(outer, reduced.coordinates(index)), index));
    }
  }

  // A tree reduction: in each round, the upper half of the remaining lanes merges into the lower.
  const int lane_distance = partition.adjacent ? 1 : slots;
  for (int half = partition.lanes / 2; half > 0; half /= 2) {
    if (lane >= half && lane < 2 * half) {
      partials[thread] = mine;
    }
    __syncthreads();
    if (lane < half) {
      mine.merge(partials[thread + half * lane_distance]);
    }
  }
  if (has_output && lane == 0) {
    store(outer, split, mine.result());
  }
}
