// How a thread of a map or a reduction goes through its elements.
//
// It takes a few lanes on the fastest axis, and then moves them along one axis for some rounds.
// Coordinates are worked out only once for all that. In each round an operand is either one vector
// load, or stays in registers, as a value for each channel does. Where the host finds neither to be
// possible there is only one round, so one kernel serves every size and alignment.

// The lanes of a thread. Those past the end of the axis repeat the last, so loads need no test.
template <int LANES>
struct Lanes {
  int count;  // of those that exist
  int at[LANES];

  INLINE Lanes(int count) : count(count) {
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
      at[lane] = lane == 0 ? 0 : min(lane, count - 1);
    }
  }
};

template <int CAPACITY>
struct Start {
  Coordinates<CAPACITY> coordinates;
  int lanes;  // that exist
  unsigned cursor;  // on the axis of the rounds
};

template <int CAPACITY>
struct Walk {
  IndexSpace<CAPACITY> threads;
  int is_wide;  // whether a thread's lanes are neighbours in memory, and all exist
  int lanes;  // that every thread has
  int with_another;  // the threads at the start of the fastest axis that have one more
  int moves_on_second;  // whether the rounds go along the second axis, and not the first
  unsigned jump;
  unsigned limit;

  INLINE Start<CAPACITY> start(int thread) const {
    const Coordinates<CAPACITY> coordinates = threads.coordinates(thread);
    const int count = lanes + (coordinates.at[0] < with_another);
    return {coordinates, count, unsigned(moves_on_second ? coordinates.at[1] : coordinates.at[0])};
  }
};

// How a tensor's offset changes from lane to lane, and from round to round.
struct Steps {
  int lane;
  int round;
};

template <class T, int LANES>
struct Reader {
  const T* next;
  int step;
  Vector<Widened<T>, LANES> values;

  INLINE Reader(const T* first, Steps steps, const Lanes<LANES>& lanes)
      : next(first), step(steps.round) {
    if (step == 0) {
#pragma unroll
      for (int lane = 0; lane < LANES; ++lane) {
        values.at[lane] = widen(first[lanes.at[lane] * steps.lane]);
      }
    }
  }

  INLINE void advance() {
    if (step != 0) {
      values = load<LANES>(next);
    }
    next += step;
  }

  // Adds the same elements of the other splits of a product, in the order of `add_partials`.
  INLINE void add_splits(int splits, int split_stride, Steps steps, const Lanes<LANES>& lanes) {
    Vector<float, LANES> sums = {};
    sums += values;
#pragma unroll 4
    for (int split = 1; split < splits; ++split) {
      Reader other(next - step + split * split_stride, steps, lanes);
      other.advance();
      sums += other.values;
    }
    values = sums;
  }
};

template <class T, class Value, int LANES>
INLINE void store_apart(T* first, int stride, int count, const Vector<Value, LANES>& values) {
#pragma unroll
  for (int lane = 0; lane < LANES; ++lane) {
    if (lane < count) {
      assign(first[lane * stride], values.at[lane]);
    }
  }
}
