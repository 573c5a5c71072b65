// Convolutions whose groups have very few channels, as plain loops. Neighbouring threads take
// neighbouring channels. Only a true depthwise layer has several LANES, each of which is a group.
// A thread divides to find where it starts, and never in a loop.

template <int RANK>
struct Windows {
  int input[RANK];
  Divisor output[RANK];
  Divisor kernel[RANK];
  int taps[RANK];  // the same, but a phase of an input's gradient may have none
  int stride[RANK];
  int pad[RANK];
  int dilation[RANK];
  int in_channels;
  Divisor out_channels;
  Divisor group_inputs;
  Divisor group_outputs;

  // Converts a flat output pixel to its position on each axis, and returns its image.
  INLINE int locate(int pixel, int (&at)[RANK]) const {
#pragma unroll
    for (int axis = RANK - 1; axis >= 0; --axis) {
      at[axis] = output[axis].pop_remainder(pixel);
    }
    return pixel;
  }
};

template <class T, int RANK>
struct ThinFilters {
  const T* data;
  int group_stride;
  int column_stride;
  int channel_stride;
  int tap_strides[RANK];
};

template <int LANES>
INLINE void multiply_add(Vector<float, LANES>& sums, const Vector<float, LANES>& a,
                         const Vector<float, LANES>& b) {
#pragma unroll
  for (int lane = 0; lane < LANES; ++lane) {
    sums.at[lane] = __fmaf_rn(a.at[lane], b.at[lane], sums.at[lane]);
  }
}

// Calls visit(inside, pixel, tap_offset) for each tap of the window of the output `at`. On the last
// axis a tap in the padding is visited too, so that the loads of a row need no branch and overlap.
template <int AXIS = 0, int RANK, class Visit>
INLINE void sweep_taps(const Windows<RANK>& windows, const int (&at)[RANK],
                       const int (&tap_strides)[RANK], int pixel, int offset, Visit visit) {
  const int size = windows.input[AXIS];
  int position = at[AXIS] * windows.stride[AXIS] - windows.pad[AXIS];
  if constexpr (AXIS == RANK - 1) {
#pragma unroll 3
    for (int tap = 0; tap < windows.taps[AXIS]; ++tap) {
      visit(unsigned(position) < unsigned(size), pixel * size + position, offset);
      position += windows.dilation[AXIS];
      offset += tap_strides[AXIS];
    }
  } else {
#pragma unroll 1
    for (int tap = 0; tap < windows.taps[AXIS]; ++tap) {
      if (unsigned(position) < unsigned(size)) {
        sweep_taps<AXIS + 1>(windows, at, tap_strides, pixel * size + position, offset, visit);
      }
      position += windows.dilation[AXIS];
      offset += tap_strides[AXIS];
    }
  }
}

// `count` is the number of outputs.
template <int LANES, int RANK, class X, class W, class Target, class Epilogue>
INLINE void convolve_thin(int thread, int count, const Windows<RANK>& windows, const X* x,
                          const ThinFilters<W, RANK>& filters, const Target& output,
                          Epilogue epilogue) {
  int row = thread * LANES;
  if (row >= count) {
    return;
  }
  const int channel = windows.out_channels.pop_remainder(row);
  int group = channel;
  const int column = windows.group_outputs.pop_remainder(group);
  int at[RANK];
  const int image = windows.locate(row, at);
  const int inputs = LANES > 1 ? 1 : windows.group_inputs.value;

  Vector<float, LANES> sums = {};
#pragma unroll 1
  for (int input = 0; input < inputs; ++input) {
    const X* const first = x + (group * inputs + input);
    const int filter = group * filters.group_stride + column * filters.column_stride +
                       input * filters.channel_stride;
    const auto visit = [&](bool inside, int pixel, int tap) {
      const Vector<float, LANES> values =
          inside ? load<LANES>(first + pixel * windows.in_channels) : Vector<float, LANES>{};
      multiply_add(sums, values, load<LANES>(filters.data + tap));
    };
    sweep_taps(windows, at, filters.tap_strides, image, filter, visit);
  }
  const int line = output.line(row);
  store(output.address(0, line, channel), epilogue(sums, line, channel));
}

// Each thread sums one weight's gradient over `length` output pixels. `partials` is
// (splits, *kernel, group_inputs, out_channels), and `count` is its size.
template <int LANES, int RANK, class X, class Y>
INLINE void thin_weight_gradient(int thread, int count, const Windows<RANK>& windows, int pixels,
                                 int length, const X* x, const Y* dy, float* partials) {
  int index = thread * LANES;
  if (index >= count) {
    return;
  }
  const int channel = windows.out_channels.pop_remainder(index);
  const int input = windows.group_inputs.pop_remainder(index);
  x += windows.group_outputs.divide(channel) * windows.group_inputs.value + input;
  int shift[RANK];
#pragma unroll
  for (int axis = RANK - 1; axis >= 0; --axis) {
    shift[axis] = windows.kernel[axis].pop_remainder(index) * windows.dilation[axis];
    shift[axis] -= windows.pad[axis];
  }
  const int begin = index * length;
  const int end = min(begin + length, pixels);
  int at[RANK];
  int image = windows.locate(begin, at);

  Vector<float, LANES> sums = {};
#pragma unroll 4
  for (int pixel = begin; pixel < end; ++pixel) {
    bool inside = true;
    int source = image;
#pragma unroll
    for (int axis = 0; axis < RANK; ++axis) {
      const int position = at[axis] * windows.stride[axis] + shift[axis];
      inside &= unsigned(position) < unsigned(windows.input[axis]);
      source = source * windows.input[axis] + position;
    }
    const Vector<float, LANES> values =
        inside ? load<LANES>(x + source * windows.in_channels) : Vector<float, LANES>{};
    multiply_add(sums, values, load<LANES>(dy + (pixel * windows.out_channels.value + channel)));

    // The position counts on as an odometer does.
    bool carries = true;
#pragma unroll
    for (int axis = RANK - 1; axis >= 0; --axis) {
      at[axis] += carries;
      carries = at[axis] == windows.output[axis].value;
      at[axis] = carries ? 0 : at[axis];
    }
    image += carries;
  }
  store(partials + thread * LANES, sums);
}
