// Indexing, for every kernel. Grids and blocks have one dimension, and all indices fit an int.

#define INLINE __device__ __forceinline__

// `block` is relative to its kernel, which may be one of several in a fused launch.
INLINE int thread_number(int block) {
  return block * blockDim.x + threadIdx.x;
}

// A GPU has no instruction for integer division, so the host works out a multiplier for it.
struct Divisor {
  int value;
  unsigned multiplier;
  int shift;

  // The dividend must not be negative.
  INLINE int divide(int dividend) const {
    return (__umulhi(dividend, multiplier) + dividend) >> shift;
  }

  // Divides `index` in place, and returns the remainder.
  INLINE int pop_remainder(int& index) const {
    const int quotient = divide(index);
    const int digit = index - quotient * value;
    index = quotient;
    return digit;
  }
};

// An index on each axis, fastest first. Loops over axes are unrolled to keep these in registers.
template <int CAPACITY>
struct Coordinates {
  int at[CAPACITY];
};

template <int CAPACITY>
struct IndexSpace {
  int count;
  int rank;
  Divisor sizes[CAPACITY - 1];  // 1 on the axes past `rank`

  INLINE Coordinates<CAPACITY> coordinates(int index) const {
    Coordinates<CAPACITY> result = {{index}};
    if (rank > 1) {
#pragma unroll
      for (int axis = 0; axis < CAPACITY - 1; ++axis) {
        result.at[axis] = sizes[axis].pop_remainder(index);
      }
      result.at[CAPACITY - 1] = index;
    }
    return result;
  }
};

template <int CAPACITY>
struct Strides {
  int steps[CAPACITY];

  INLINE int offset(const Coordinates<CAPACITY>& coordinates) const {
    int sum = 0;
#pragma unroll
    for (int axis = 0; axis < CAPACITY; ++axis) {
      sum += coordinates.at[axis] * steps[axis];
    }
    return sum;
  }
};
