// Loads and stores of neighbouring elements in one instruction, and the types of their storage.

struct bfloat16 {
  unsigned short bits;
};

// A lane is one of the elements that a thread takes at once. The address must suit the alignment.
template <class T, int LANES>
struct alignas(sizeof(T) * LANES) Vector {
  T at[LANES];
};

// Kernels compute in float and int, whatever the storage.
INLINE float widen(float value) { return value; }
INLINE float widen(bfloat16 value) { return __uint_as_float(unsigned(value.bits) << 16); }
INLINE int widen(int value) { return value; }
INLINE int widen(unsigned char value) { return value; }

template <class T>
using Widened = decltype(widen(T()));

INLINE void assign(float& target, float value) { target = value; }
INLINE void assign(bfloat16& target, float value) { target.bits = bfloat16_bits(value); }
INLINE void assign(int& target, int value) { target = value; }

template <int LANES, class T>
INLINE Vector<Widened<T>, LANES> load(const T* address) {
  const Vector<T, LANES> stored = *reinterpret_cast<const Vector<T, LANES>*>(address);
  Vector<Widened<T>, LANES> values;
#pragma unroll
  for (int lane = 0; lane < LANES; ++lane) {
    values.at[lane] = widen(stored.at[lane]);
  }
  return values;
}

template <class T, class Value, int LANES>
INLINE void store(T* address, const Vector<Value, LANES>& values) {
  Vector<T, LANES> stored;
#pragma unroll
  for (int lane = 0; lane < LANES; ++lane) {
    assign(stored.at[lane], values.at[lane]);
  }
  *reinterpret_cast<Vector<T, LANES>*>(address) = stored;
}

template <int LANES>
INLINE void operator+=(Vector<float, LANES>& sums, const Vector<float, LANES>& terms) {
#pragma unroll
  for (int lane = 0; lane < LANES; ++lane) {
    sums.at[lane] += terms.at[lane];
  }
}
