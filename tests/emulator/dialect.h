// The part of CUDA C++ that our kernels use, for g++. It goes in front of their unchanged source.
// There are no standard headers here: NVRTC has none either, and they are slow to parse.

#define __global__
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(threads)

// One block runs at a time, so a module's static data is the shared memory of the current block.
#define __shared__ static

struct alignas(16) float4 {
  float x, y, z, w;
};

struct Dimensions {
  unsigned x;
};

extern "C" {
// Within one thread these never change, which is what `const` promises.
__attribute__((const)) Dimensions emulator_thread();
__attribute__((const)) Dimensions emulator_block();
__attribute__((const)) Dimensions emulator_block_size();
int emulator_barrier(int line, int vote);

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
#define __syncthreads() (void)emulator_barrier(__LINE__, 0)
#define __syncthreads_or(vote) emulator_barrier(__LINE__, vote)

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

// Twins of the two PTX instructions in tensor_cores.cuh. A warp's lanes meet at barriers of the whole
// block here, so a race between two such instructions goes unseen.
__forceinline__ unsigned to_tf32(float value) {
  const unsigned bits = __builtin_bit_cast(unsigned, value);
  return value != value ? bits : (bits + 0x1000) & ~0x1fffu;
}

__forceinline__ void multiply_in_warp(const unsigned (&a)[4], const unsigned (&b)[2], float (&c)[4]) {
  static float left[8][16][8], right[8][8][8];
  const int warp = threadIdx.x / 32, group = threadIdx.x % 32 / 4, place = threadIdx.x % 4;
  left[warp][group][place] = __uint_as_float(a[0]);
  left[warp][group + 8][place] = __uint_as_float(a[1]);
  left[warp][group][place + 4] = __uint_as_float(a[2]);
  left[warp][group + 8][place + 4] = __uint_as_float(a[3]);
  right[warp][place][group] = __uint_as_float(b[0]);
  right[warp][place + 4][group] = __uint_as_float(b[1]);
  __syncthreads();
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8; ++k) {
      c[i] += left[warp][group + (i < 2 ? 0 : 8)][k] * right[warp][k][2 * place + (i & 1)];
    }
  }
  __syncthreads();
}
