// The operands of a GEMM. Each finds an element from an outer index (the row of the left side, or
// the column of the right) and a depth. The two are resolved separately, so that a thread computes
// its outer indices once, and one depth for each step.

struct Offset {
  int offset;
};

template <class T>
struct Matrix {
  using Element = T;
  using Location = Offset;

  const T* data;
  int group_stride;
  int outer_stride;
  int depth_stride;

  INLINE Offset outer(int index, int group) const {
    return {group * group_stride + index * outer_stride};
  }
  INLINE Offset depth(int index) const { return {index * depth_stride}; }
  INLINE bool contains(Offset, Offset) const { return true; }
};

// Filters with any strides, whose depth is (*taps, channel).
template <class T, int RANK>
struct Filters {
  using Element = T;
  using Location = Offset;

  const T* data;
  int group_stride;
  int outer_stride;
  int channel_stride;
  int tap_strides[RANK];
  Divisor channels;
  Divisor taps[RANK];

  INLINE Offset outer(int index, int group) const {
    return {group * group_stride + index * outer_stride};
  }

  INLINE Offset depth(int index) const {
    int offset = channels.pop_remainder(index) * channel_stride;
#pragma unroll
    for (int axis = RANK - 1; axis > 0; --axis) {
      offset += taps[axis].pop_remainder(index) * tap_strides[axis];
    }
    return {offset + index * tap_strides[0]};
  }

  INLINE bool contains(Offset, Offset) const { return true; }
};

// The windows of a channels-last image, as a matrix that is never written out. Its outer index is
// (image, *pixel) and its depth is (*tap, channel), or the other way round if it is TRANSPOSED.
template <class T, int RANK, bool TRANSPOSED>
struct Patches {
  using Element = T;

  const T* data;
  int size[RANK];
  int strides[RANK];
  int image_stride;
  Divisor channels;  // of a group
  Divisor output[RANK];
  Divisor kernel[RANK];
  int stride[RANK];
  int pad[RANK];
  int dilation[RANK];

  // The sum of a pixel's location and a tap's is an image element, or lies in the padding.
  struct Location {
    int offset;
    int at[RANK];
  };

  INLINE Location outer(int index, int group) const {
    Location location = TRANSPOSED ? tap(index) : pixel(index);
    location.offset += group * channels.value;
    return location;
  }

  INLINE Location depth(int index) const { return TRANSPOSED ? pixel(index) : tap(index); }

  INLINE bool contains(const Location& first, const Location& second) const {
    bool inside = true;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      // A negative index becomes huge as an unsigned number, so one comparison checks both ends.
      inside &= unsigned(first.at[axis] + second.at[axis]) < unsigned(size[axis]);
    }
    return inside;
  }

  INLINE Location pixel(int index) const {
    Location location = {0, {}};
#pragma unroll
    for (int axis = RANK - 1; axis >= 0; --axis) {
      location.at[axis] = output[axis].pop_remainder(index) * stride[axis] - pad[axis];
      location.offset += location.at[axis] * strides[axis];
    }
    location.offset += index * image_stride;
    return location;
  }

  INLINE Location tap(int index) const {
    Location location = {channels.pop_remainder(index), {}};
#pragma unroll
    for (int axis = RANK - 1; axis >= 0; --axis) {
      location.at[axis] = (axis > 0 ? kernel[axis].pop_remainder(index) : index) * dilation[axis];
      location.offset += location.at[axis] * strides[axis];
    }
    return location;
  }
};
