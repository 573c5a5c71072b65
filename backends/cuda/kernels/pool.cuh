// Pooling of channels-last images. Neighbouring threads take neighbouring channels. A gradient
// gathers from the windows that cover its input, so it needs no atomics.

// An element of an image.
template <int RANK>
struct Element {
  int pixel;  // counted through the whole batch
  int channel;
  int image;
  int at[RANK];
};

// The positions from `begin` up to `end` on each axis.
template <int RANK>
struct Box {
  int begin[RANK];
  int end[RANK];
};

template <int RANK>
struct Pooling {
  int count;  // the number of elements in the target
  Divisor channels;
  Divisor input[RANK];
  Divisor output[RANK];
  Divisor stride[RANK];
  int kernel[RANK];
  int pad[RANK];

  // Converts a flat index to an element of images whose spatial size is `size`.
  INLINE Element<RANK> element(int index, const Divisor (&size)[RANK]) const {
    Element<RANK> result;
    result.channel = channels.pop_remainder(index);
    result.pixel = index;
#pragma unroll
    for (int axis = RANK - 1; axis >= 0; --axis) {
      result.at[axis] = size[axis].pop_remainder(index);
    }
    result.image = index;
    return result;
  }

  INLINE Box<RANK> inputs_of(const Element<RANK>& y) const {
    Box<RANK> box;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      const int start = y.at[axis] * stride[axis].value - pad[axis];
      box.begin[axis] = max(start, 0);
      box.end[axis] = min(start + kernel[axis], input[axis].value);
    }
    return box;
  }

  INLINE Box<RANK> outputs_of(const Element<RANK>& x) const {
    Box<RANK> box;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      const int padded = x.at[axis] + pad[axis];
      box.begin[axis] = padded < kernel[axis] ? 0 : stride[axis].divide(padded - kernel[axis]) + 1;
      box.end[axis] = min(stride[axis].divide(padded) + 1, output[axis].value);
    }
    return box;
  }

  // Caffe counts padding in an average's divisor, but not the overhang.
  INLINE float area(const int (&at)[RANK]) const {
    int product = 1;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      const int start = at[axis] * stride[axis].value - pad[axis];
      product *= min(kernel[axis], input[axis].value + pad[axis] - start);
    }
    return product;
  }
};

template <int RANK>
INLINE int pixels_in(const Divisor (&size)[RANK]) {
  int product = 1;
#pragma unroll
  for (int axis = 0; axis < RANK; ++axis) {
    product *= size[axis].value;
  }
  return product;
}

// Calls visit(pixel, at) for each position of `box` in row-major order, with one loop for each
// axis. `pixel` starts as the image, and ends up counted through the whole batch.
template <int AXIS = 0, int RANK, class Visit>
INLINE void sweep(const Box<RANK>& box, const Divisor (&size)[RANK], int pixel, Visit visit,
                  Coordinates<RANK> coordinates = {}) {
  if constexpr (AXIS == RANK) {
    visit(pixel, coordinates.at);
  } else {
#pragma unroll 1
    for (int i = box.begin[AXIS]; i < box.end[AXIS]; ++i) {
      coordinates.at[AXIS] = i;
      sweep<AXIS + 1>(box, size, pixel * size[AXIS].value + i, visit, coordinates);
    }
  }
}

template <int RANK, class Store>
INLINE void max_pool(int index, const Pooling<RANK>& pooling,
                     const float* x, int* argmax_indices, Store store) {
  if (index >= pooling.count) {
    return;
  }
  const Element<RANK> y = pooling.element(index, pooling.output);
  const int first_pixel = y.image * pixels_in(pooling.input);
  float largest = __uint_as_float(0xff7fffffu);  // the lowest finite float
  int argmax = -1;
  sweep(pooling.inputs_of(y), pooling.input, y.image, [&](int pixel, const int (&)[RANK]) {
    const float value = x[pixel * pooling.channels.value + y.channel];
    if (value > largest) {
      largest = value;
      argmax = pixel - first_pixel;
    }
  });
  store(y.pixel, y.channel, largest);
  if (argmax_indices != nullptr) {
    argmax_indices[index] = argmax;
  }
}

template <int RANK, class Store>
INLINE void average_pool(int index, const Pooling<RANK>& pooling,
                         const float* x, Store store) {
  if (index >= pooling.count) {
    return;
  }
  const Element<RANK> y = pooling.element(index, pooling.output);
  float sum = 0.0f;
  sweep(pooling.inputs_of(y), pooling.input, y.image, [&](int pixel, const int (&)[RANK]) {
    sum += x[pixel * pooling.channels.value + y.channel];
  });
  store(y.pixel, y.channel, sum / pooling.area(y.at));
}

template <int RANK, class Store>
INLINE void max_pool_gradient(int index, const Pooling<RANK>& pooling,
                              const float* dy, const int* argmax_indices, Store store) {
  if (index >= pooling.count) {
    return;
  }
  const Element<RANK> x = pooling.element(index, pooling.input);
  const int own = x.pixel - x.image * pixels_in(pooling.input);
  float sum = 0.0f;
  sweep(pooling.outputs_of(x), pooling.output, x.image, [&](int pixel, const int (&)[RANK]) {
    const int offset = pixel * pooling.channels.value + x.channel;
    if (argmax_indices[offset] == own) {
      sum += dy[offset];
    }
  });
  store(x.pixel, x.channel, sum);
}

template <int RANK, class Store>
INLINE void average_pool_gradient(int index, const Pooling<RANK>& pooling,
                                  const float* dy, Store store) {
  if (index >= pooling.count) {
    return;
  }
  const Element<RANK> x = pooling.element(index, pooling.input);
  float sum = 0.0f;
  sweep(pooling.outputs_of(x), pooling.output, x.image, [&](int pixel, const int (&at)[RANK]) {
    sum += dy[pixel * pooling.channels.value + x.channel] / pooling.area(at);
  });
  store(x.pixel, x.channel, sum);
}
