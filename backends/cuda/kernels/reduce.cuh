// Reductions. Values meet in an order that depends on the sizes alone: there are no atomics.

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
struct Sharing {
  int lanes;  // threads of a block for each output: a power of two
  int adjacent;
  int splits;  // blocks for each output
};

template <class Accumulator, int THREADS, class Kept, class Reduced, class Load, class Store>
INLINE void reduce(int block, const Kept& kept, const Reduced& reduced, Sharing sharing,
                   Load load, Store store) {
  __shared__ Accumulator shares[THREADS];

  const int thread = threadIdx.x;
  const int slots = THREADS / sharing.lanes;
  const int lane = sharing.adjacent ? thread % sharing.lanes : thread / slots;
  const int slot = sharing.adjacent ? thread / sharing.lanes : thread % slots;
  const int split = block % sharing.splits;
  const int output = block / sharing.splits * slots + slot;
  const bool has_output = output < kept.count;
  const auto outer = kept.place(output);

  Accumulator mine = Accumulator::identity();
  if (has_output) {
    const int step = sharing.splits * sharing.lanes;
#pragma unroll 2
    for (int index = split * sharing.lanes + lane; index < reduced.count; index += step) {
      mine.merge(Accumulator::of(load(outer, reduced.place(index)), index));
    }
  }

  // In each round the upper half of the lanes that are left hands over to the lower half.
  const int lane_distance = sharing.adjacent ? 1 : slots;
  for (int half = sharing.lanes / 2; half > 0; half /= 2) {
    if (lane >= half && lane < 2 * half) {
      shares[thread] = mine;
    }
    __syncthreads();
    if (lane < half) {
      mine.merge(shares[thread + half * lane_distance]);
    }
  }
  if (has_output && lane == 0) {
    store(outer, split, mine.result());
  }
}
