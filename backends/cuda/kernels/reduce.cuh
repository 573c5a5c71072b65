// Reductions. They use no atomics, so the order of the additions depends only on the shapes.

INLINE float minus_infinity() {
  return __uint_as_float(0xff800000u);
}

struct Sum {
  float total = 0.0f;

  static INLINE Sum of(float value, int) { return {value}; }
  INLINE void merge(Sum other) { total += other.total; }
  INLINE float result() const { return total; }
};

// NaN compares as false, so it never replaces anything.
struct Max {
  float largest = minus_infinity();

  static INLINE Max of(float value, int) { return {value}; }
  INLINE void merge(Max other) { largest = other.largest > largest ? other.largest : largest; }
  INLINE float result() const { return largest; }
};

struct alignas(8) ArgMax {
  float largest = minus_infinity();
  int index = 0;

  static INLINE ArgMax of(float value, int index) { return {value, index}; }
  INLINE void merge(ArgMax other) {
    if (other.largest > largest || (other.largest == largest && other.index < index)) {
      *this = other;
    }
  }
  INLINE int result() const { return index; }
};

// A team of threads shares each output. Neighbouring threads should read neighbouring addresses.
// So where memory runs along a reduced axis, a team's members are adjacent, and a thread's lanes
// belong to one output. Otherwise the teams are interleaved, and each lane is an output.
struct Partition {
  int members;  // of a team: a power of two
  int teams;  // in a block
  int adjacent;
  Divisor splits;  // the blocks for each output
};

struct Role {
  int team;  // counted through all blocks
  int member;
  int split;

  INLINE Role(int block, const Partition& partition) {
    const int thread = threadIdx.x;
    const int inner = partition.adjacent ? partition.members : partition.teams;
    const int low = thread & (inner - 1);
    const int high = thread >> (__ffs(inner) - 1);
    split = partition.splits.pop_remainder(block);
    team = block * partition.teams + (partition.adjacent ? high : low);
    member = partition.adjacent ? low : high;
  }
};

// Merges a thread's accumulators with those of its team, and stores `finish(result)`.
template <class Accumulator, int LANES, class T, class Finish>
INLINE void finish_reduction(Vector<Accumulator, LANES> mine, const Partition& partition,
                             const Role& role, int outputs, T* first, int stride, Finish finish) {
  if (partition.adjacent) {
#pragma unroll
    for (int lane = 1; lane < LANES; ++lane) {
      mine.at[0].merge(mine.at[lane]);
    }
  }
  merge_team(mine, role.member, partition.members, partition.adjacent ? 1 : partition.teams,
             [](Vector<Accumulator, LANES>& into, const Vector<Accumulator, LANES>& other) {
#pragma unroll
               for (int lane = 0; lane < LANES; ++lane) {
                 into.at[lane].merge(other.at[lane]);
               }
             });
  if (role.member == 0) {
    Vector<Widened<T>, LANES> results;
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
      results.at[lane] = finish(mine.at[lane].result());
    }
    store_apart(first, stride, outputs, results);
  }
}
