// The part of CUDA C++ that our kernels use, for g++. It goes in front of their unchanged source.
// There are no standard headers here: NVRTC has none either, and they are slow to parse.

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)

// One block runs at a time, so a module's static data is the shared memory of the current block.
#define __shared__ static

struct Dimensions {
  unsigned x;
};

extern "C" {
// Within one thread these never change, which is what `const` promises.
__attribute__((const)) Dimensions emulator_thread();
__attribute__((const)) Dimensions emulator_block();
__attribute__((const)) Dimensions emulator_block_size();
void emulator_barrier(int line);
void emulator_start_copy(void* target, const void* source, int bytes, bool inside);
void emulator_commit_copies();
void emulator_wait_for_copies(int pending);
void emulator_load_matrices(const void* line, unsigned* words, bool transposes);
void emulator_multiply(const unsigned* a, const unsigned* b, float* c, bool is_bfloat16);

float expf(float);
float fabsf(float);
float logf(float);
float powf(float, float);
float sqrtf(float);
float tanhf(float);

// The linker puts these two around the module's static data.
__attribute__((visibility("hidden"))) extern char __bss_start[], _end[];

__attribute__((visibility("default"), no_sanitize("thread", "undefined")))
void emulator_shared_memory(char** bounds) {
  bounds[0] = __bss_start;
  bounds[1] = _end;
}
}

#define threadIdx emulator_thread()
#define blockIdx emulator_block()
#define blockDim emulator_block_size()
#define __syncthreads() emulator_barrier(__LINE__)

__forceinline__ int min(int a, int b) {
  return a < b ? a : b;
}

__forceinline__ int max(int a, int b) {
  return a > b ? a : b;
}

__forceinline__ unsigned __umulhi(unsigned a, unsigned b) {
  return static_cast<unsigned long long>(a) * b >> 32;
}

__forceinline__ float __uint_as_float(unsigned bits) {
  return __builtin_bit_cast(float, bits);
}

__forceinline__ unsigned __float_as_uint(float value) {
  return __builtin_bit_cast(unsigned, value);
}

__forceinline__ int __ffs(int bits) {
  return __builtin_ffs(bits);
}

// This rounds twice, since not every processor has the instruction and a call would be slow.
__forceinline__ float __fmaf_rn(float a, float b, float c) {
  return a * b + c;
}

// Twins of the functions in ptx.cuh. A card older than compute capability 8.0 has none of them.
extern "C" void emulator_illegal_instruction();

__forceinline__ void needs_ampere() {
  if (__CUDA_ARCH__ < 800) {
    emulator_illegal_instruction();
  }
}

__forceinline__ unsigned short bfloat16_bits(float value) {
  needs_ampere();
  const unsigned bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <int BYTES>
__forceinline__ void start_copy(void* target, const void* source, bool inside) {
  static_assert(BYTES == 4 || BYTES == 16);
  needs_ampere();
  emulator_start_copy(target, source, BYTES, inside);
}

__forceinline__ void commit_copies() {
  needs_ampere();
  emulator_commit_copies();
}

template <int PENDING>
__forceinline__ void wait_for_copies() {
  needs_ampere();
  emulator_wait_for_copies(PENDING);
}

template <bool TRANSPOSES>
__forceinline__ void load_matrices(const void* line, unsigned (&words)[4]) {
  needs_ampere();
  emulator_load_matrices(line, words, TRANSPOSES);
}

template <bool IS_BFLOAT16>
__forceinline__ void multiply_in_warp(const unsigned (&a)[4], const unsigned (&b)[2],
                                      float (&c)[4]) {
  needs_ampere();
  emulator_multiply(a, b, c, IS_BFLOAT16);
}
