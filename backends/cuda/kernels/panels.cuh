// One step of one side of a GEMM in shared memory, and the copies that fill it.

constexpr bool HAS_ASYNC_COPIES = __CUDA_ARCH__ >= 800;
constexpr int STEP_BYTES = 64;  // the depth that a block multiplies between two barriers

// A panel keeps the order that its operand has in global memory, since an asynchronous copy cannot
// transpose. A line is one outer index if memory runs ALONG_DEPTH, and one depth if not.
//
// Within a line, the pieces of 16 bytes are swizzled: their number is XORed with the line's lowest
// three bits, reversed. Then the same piece of 8 successive lines, and equally 2 pieces of 4 lines
// or 4 pieces of 2, lie in different banks. Those are all the patterns that are used.
template <class T, int WIDTH_, bool ALONG_DEPTH_>
struct Panel {
  using Element = T;
  static constexpr int WIDTH = WIDTH_;
  static constexpr bool ALONG_DEPTH = ALONG_DEPTH_;
  static constexpr int STEP = STEP_BYTES / sizeof(T);
  static constexpr int BYTES = WIDTH * STEP_BYTES;
  static constexpr int LINE_BYTES = ALONG_DEPTH ? STEP_BYTES : WIDTH * sizeof(T);

  static INLINE int place(int outer, int depth) {
    const int line = ALONG_DEPTH ? outer : depth;
    const int byte = (ALONG_DEPTH ? depth : outer) * int(sizeof(T));
    const int swizzle = (line & 1) << 6 | (line & 2) << 4 | (line & 4) << 2;
    return line * LINE_BYTES + (byte ^ (swizzle & (LINE_BYTES - 1)));
  }

  // The place of the sum of two positions, if they share no bit below a whole row of banks. With a
  // constant second position, that is mostly an offset within the instruction.
  static INLINE int moved(int first, int outer, int depth) {
    const int second = place(outer, depth);
    return (first ^ (second & 127)) + (second & ~127);
  }
};

// Copies one thread's part of each panel: one depth at several outer indices. A copy takes 16 bytes
// if the operand IS_WIDE, and else one element. Neighbouring threads read neighbouring addresses.
template <class Source, class P, int THREADS, bool IS_WIDE>
struct Loader {
  using T = typename P::Element;
  static constexpr int UNIT = IS_WIDE ? 16 / sizeof(T) : 1;
  static constexpr int IN_LINE = P::ALONG_DEPTH ? P::STEP / UNIT : THREADS / P::STEP;  // threads
  static constexpr int SPACING = P::ALONG_DEPTH ? THREADS / IN_LINE : IN_LINE * UNIT;
  static constexpr int COUNT = P::WIDTH / SPACING;
  static constexpr bool IS_ASYNC = HAS_ASYNC_COPIES && UNIT * sizeof(T) >= 4;
  static_assert(COUNT * SPACING == P::WIDTH);
  using Unit = Vector<T, UNIT>;

  int depth;
  int place;
  typename Source::Location locations[COUNT];
  Unit held[IS_ASYNC ? 1 : COUNT];  // on their way, without asynchronous copies

  INLINE Loader(const Source& source, int group, int first, int limit) {
    const int line = threadIdx.x / IN_LINE;
    const int along = threadIdx.x % IN_LINE * UNIT;
    const int outer = P::ALONG_DEPTH ? line : along;
    depth = P::ALONG_DEPTH ? along : line;
    place = P::place(outer, depth);
    const int last = limit - (P::ALONG_DEPTH ? 1 : UNIT);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      // Past the edge the last one is read again. Those sums are never stored.
      locations[i] = source.outer(min(first + outer + i * SPACING, last), group);
    }
  }

  // Starts to fetch the step at `begin`. What lies past `end` or in the padding becomes zero.
  INLINE void fetch(const Source& source, char* panel, int begin, int end) {
    const bool exists = begin + depth < end;
    const auto location = source.depth(exists ? begin + depth : 0);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const bool inside = exists & source.contains(locations[i], location);
      const T* const from = source.data + (locations[i].offset + location.offset);
      if constexpr (IS_ASYNC) {
        start_copy<sizeof(Unit)>(panel + P::moved(place, i * SPACING, 0), from, inside);
      } else {
        held[i] = inside ? *reinterpret_cast<const Unit*>(from) : Unit{};
      }
    }
  }

  INLINE void put(char* panel) const {
    if constexpr (!IS_ASYNC) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        *reinterpret_cast<Unit*>(panel + P::moved(place, i * SPACING, 0)) = held[i];
      }
    }
  }
};
