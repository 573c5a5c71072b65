// Adds the partial sums of a GEMM whose depth was split. They are (splits, groups, rows, columns).
struct Splits {
  int count;
  int size;  // of each
  int members;  // the threads that share a vector of outputs: a power of two
  Divisor columns;
  Divisor rows;
};

template <int LANES, class Target, class Epilogue>
INLINE void add_partials(int block, const Splits& splits, const float* partials,
                         const Target& output, Epilogue epilogue) {
  const int teams = blockDim.x / splits.members;
  const int member = threadIdx.x / teams;
  int index = (block * teams + threadIdx.x % teams) * LANES;
  const bool exists = index < splits.size;
  Vector<float, LANES> sums = {};
  if (exists) {
#pragma unroll 4
    for (int split = member; split < splits.count; split += splits.members) {
      sums += load<LANES>(partials + split * splits.size + index);
    }
  }
  merge_team(sums, member, splits.members, teams,
             [](Vector<float, LANES>& into, const Vector<float, LANES>& other) { into += other; });
  if (exists && member == 0) {
    const int column = splits.columns.pop_remainder(index);
    const int line = output.line(splits.rows.pop_remainder(index));
    store(output.address(index, line, column), epilogue(sums, line, output.channel(index, column)));
  }
}
