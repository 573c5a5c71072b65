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

// Each thread takes LANES channels, the first of which is element `index` of the target.
template <int LANES, int RANK, class T, class Store>
INLINE void max_pool(int index, const Pooling<RANK>& pooling, const T* x, int* argmax_indices,
                     Store finish) {
  const Element<RANK> y = pooling.element(index, pooling.output);
  const int first_pixel = y.image * pixels_in(pooling.input);
  Vector<float, LANES> largest;
  Vector<int, LANES> argmax;
#pragma unroll
  for (int lane = 0; lane < LANES; ++lane) {
    largest.at[lane] = __uint_as_float(0xff7fffffu);  // the lowest finite float
    argmax.at[lane] = -1;
  }
  sweep(pooling.inputs_of(y), pooling.input, y.image, [&](int pixel, const int (&)[RANK]) {
    const auto values = load<LANES>(x + (pixel * pooling.channels.value + y.channel));
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
      if (values.at[lane] > largest.at[lane]) {
        largest.at[lane] = values.at[lane];
        argmax.at[lane] = pixel - first_pixel;
      }
    }
  });
  finish(largest, y.pixel, y.channel);
  if (argmax_indices != nullptr) {
    store(argmax_indices + index, argmax);
  }
}

template <int LANES>
INLINE Vector<float, LANES> divided(Vector<float, LANES> values, float area) {
#pragma unroll
  for (int lane = 0; lane < LANES; ++lane) {
    values.at[lane] /= area;
  }
  return values;
}

template <int LANES, int RANK, class T, class Store>
INLINE void average_pool(int index, const Pooling<RANK>& pooling, const T* x, Store finish) {
  const Element<RANK> y = pooling.element(index, pooling.output);
  Vector<float, LANES> sums = {};
  sweep(pooling.inputs_of(y), pooling.input, y.image, [&](int pixel, const int (&)[RANK]) {
    sums += load<LANES>(x + (pixel * pooling.channels.value + y.channel));
  });
  finish(divided(sums, pooling.area(y.at)), y.pixel, y.channel);
}

template <int LANES, int RANK, class T, class Store>
INLINE void max_pool_gradient(int index, const Pooling<RANK>& pooling, const T* dy,
                              const int* argmax_indices, Store finish) {
  const Element<RANK> x = pooling.element(index, pooling.input);
  const int own = x.pixel - x.image * pixels_in(pooling.input);
  Vector<float, LANES> sums = {};
  sweep(pooling.outputs_of(x), pooling.output, x.image, [&](int pixel, const int (&)[RANK]) {
    const int offset = pixel * pooling.channels.value + x.channel;
    const auto argmax = load<LANES>(argmax_indices + offset);
    const auto values = load<LANES>(dy + offset);
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
      sums.at[lane] += argmax.at[lane] == own ? values.at[lane] : 0.0f;
    }
  });
  finish(sums, x.pixel, x.channel);
}

template <int LANES, int RANK, class T, class Store>
INLINE void average_pool_gradient(int index, const Pooling<RANK>& pooling, const T* dy,
                                  Store finish) {
  const Element<RANK> x = pooling.element(index, pooling.input);
  Vector<float, LANES> sums = {};
  sweep(pooling.outputs_of(x), pooling.output, x.image, [&](int pixel, const int (&at)[RANK]) {
    const auto values = load<LANES>(dy + (pixel * pooling.channels.value + x.channel));
    sums += divided(values, pooling.area(at));
  });
  finish(sums, x.pixel, x.channel);
}
