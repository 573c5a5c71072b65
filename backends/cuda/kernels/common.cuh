// Indexing, for every kernel. Grids and blocks have one dimension, and all indices fit an int.

#define INLINE __device__ __forceinline__

// `block` counts within a kernel, which may be only one part of a launch.
INLINE int thread_number(int block) {
  return block * blockDim.x + threadIdx.x;
}

// A GPU has no instruction for integer division, so the host works out a multiplier for it.
struct Divisor {
  int value;
  unsigned multiplier;
  int shift;

  // For a dividend that is not negative.
  INLINE int divide(int dividend) const {
    return (__umulhi(dividend, multiplier) + dividend) >> shift;
  }

  // Takes the fastest digit off a flat index, and returns it.
  INLINE int peel(int& index) const {
    const int quotient = divide(index);
    const int digit = index - quotient * value;
    index = quotient;
    return digit;
  }
};

// An index on each axis, fastest first. Loops over axes are unrolled to keep these in registers.
template <int CAPACITY>
struct Place {
  int at[CAPACITY];
};

template <int CAPACITY>
struct Space {
  int count;
  int rank;
  Divisor sizes[CAPACITY - 1];  // 1 on the axes past `rank`

  INLINE Place<CAPACITY> place(int index) const {
    Place<CAPACITY> result = {{index}};
    if (rank > 1) {
#pragma unroll
      for (int axis = 0; axis < CAPACITY - 1; ++axis) {
        result.at[axis] = sizes[axis].peel(index);
      }
      result.at[CAPACITY - 1] = index;
    }
    return result;
  }
};

template <int CAPACITY>
struct Strides {
  int steps[CAPACITY];

  INLINE int offset(const Place<CAPACITY>& place) const {
    int sum = 0;
#pragma unroll
    for (int axis = 0; axis < CAPACITY; ++axis) {
      sum += place.at[axis] * steps[axis];
    }
    return sum;
  }
};
