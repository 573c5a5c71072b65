// Merges the values of a block's threads in a fixed order.

// The kernels of a fused launch all use this one array, since a block runs only one at a time.
__shared__ Vector<float, 4> tree_memory[256];

// `merge(mine, other)` leaves the result with the member 0 of each team. `members` is a power of
// two, and they lie `distance` threads apart. In each round the upper half merges into the lower.
template <class Value, class Merge>
INLINE void merge_team(Value& mine, int member, int members, int distance, Merge merge) {
  static_assert(sizeof(Value) <= sizeof(tree_memory[0]));
  Value* const values = reinterpret_cast<Value*>(tree_memory);
#pragma unroll 1
  for (int half = members / 2; half > 0; half /= 2) {
    if (member >= half && member < 2 * half) {
      values[threadIdx.x] = mine;
    }
    __syncthreads();
    if (member < half) {
      const Value other = values[threadIdx.x + half * distance];
      merge(mine, other);
    }
  }
  __syncthreads();
}
