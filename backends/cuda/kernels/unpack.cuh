// Hands the parts of one upload to their tensors. Each block copies one part.
struct Part {
  int* target;
  int start;
  int count;
};

template <int PARTS>
struct Parts {
  Part each[PARTS];

  INLINE void unpack(int block, const int* packed) const {
    Part part = each[0];
#pragma unroll
    for (int number = 1; number < PARTS; ++number) {
      part = number == block ? each[number] : part;
    }
    for (int index = threadIdx.x; index < part.count; index += blockDim.x) {
      part.target[index] = packed[part.start + index];
    }
  }
};
