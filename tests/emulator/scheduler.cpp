// Runs a kernel one block at a time, with a fiber for each thread, and checks what it does.
//
// Checked kernels are built with -fsanitize=thread and parts of -fsanitize=undefined, but without
// the sanitizers' libraries. The hooks that the compiler calls are defined here, so every load and
// store is held against the launch's own arrays and against a record of who last touched it.
//
// The instructions that a warp runs together are here too, and so are asynchronous copies, which
// arrive as late as a card may deliver them: when their thread waits for them.

#include <pthread.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <map>
#include <vector>

namespace {

constexpr int WARP = 32;
constexpr int BANKS = 32;
constexpr int MAX_THREADS = 1024;
constexpr int MAX_REGIONS = 513;  // shared memory, and 4 KiB of pointers
constexpr size_t STACK_BYTES = 1 << 16;
constexpr uint16_t SEVERAL_THREADS = 0xffff;
constexpr uint16_t COPY_UNDER_WAY = 0xfffe;  // stands for the thread that last wrote

// These two are filled in by _scheduler.py.
struct Region {
  char* start;
  size_t bytes;
  int writable;
  int shared;
  int cell_bytes;  // the smallest unit that a thread writes
};

struct Launch {
  void (*kernel)(void**);
  void** arguments;
  Region* regions;
  int region_count;
  int checked;
  unsigned blocks;
  unsigned threads;
  int counts_conflicts;
  uint64_t conflicts;  // the result: the passes over the banks beyond the fewest possible
};

// A phase is the time between two barriers of one block. Phases count up from 1 through a launch.
struct Touch {
  uint32_t phase;
  uint16_t thread;
};

// One for each cell of a writable region.
struct History {
  Touch write;
  Touch read;
};

struct Copy {
  char* target;
  const char* source;  // null for zeros
  int bytes;
  int group;
};

// An instruction that all lanes of a warp run together, with one lane's operands.
struct Collective {
  enum Kind { NONE, LOAD_MATRICES, MULTIPLY } kind;
  const void* site;
  bool variant;
  const void* first;
  const void* second;
  void* result;
};

struct Fiber {
  jmp_buf context;
  int barrier;  // the line at which it waits, or 0 once it has returned
  Collective collective;  // at which it waits instead
  std::deque<Copy> copies;
  int groups;  // of copies, committed so far
};

// The accesses of a warp's lanes to shared memory from one place in the code, in order.
struct Site {
  size_t bytes;
  std::vector<uintptr_t> addresses[WARP];
};

pthread_mutex_t one_launch_at_a_time = PTHREAD_MUTEX_INITIALIZER;
alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
Fiber fibers[MAX_THREADS];
unsigned fibers_made;
jmp_buf scheduler;

Launch launch;
History* histories[MAX_REGIONS];
unsigned block, thread;
uint32_t phase, first_phase_of_block;
std::map<const void*, Site> sites;
char* fault;
size_t fault_capacity;

[[noreturn]] void fail(const char* what) {
  snprintf(fault, fault_capacity, "%s, in thread %u of block %u", what, thread, block);
  _longjmp(scheduler, 1);
}

void pause_at(int barrier, Collective collective = {}) {
  fibers[thread].barrier = barrier;
  fibers[thread].collective = collective;
  if (!_setjmp(fibers[thread].context)) {
    _longjmp(scheduler, 1);
  }
}

void run_fiber() {
  for (;;) {
    pause_at(0);
    launch.kernel(launch.arguments);
  }
}

void resume(unsigned number) {
  thread = number;
  if (!_setjmp(scheduler)) {
    _longjmp(fibers[number].context, 1);
  }
}

// Only the first switch to a fiber uses ucontext, which makes a system call at every switch.
void make_fiber(unsigned number) {
  ucontext_t context;
  getcontext(&context);
  context.uc_link = nullptr;
  context.uc_stack.ss_sp = stacks[number];
  // Staggered, or the tops of all stacks would compete for the same lines of the cache.
  context.uc_stack.ss_size = STACK_BYTES - number % 61 * 320;
  makecontext(&context, run_fiber, 0);
  thread = number;
  if (!_setjmp(scheduler)) {
    setcontext(&context);
  }
}

// Whether nothing orders `earlier` before the current access. Blocks are never ordered, but each
// has shared memory of its own.
inline bool races(Touch earlier, bool shared) {
  if (earlier.phase == phase) {
    return earlier.thread != thread;
  }
  return !shared && earlier.phase != 0 && earlier.phase < first_phase_of_block;
}

inline void record(History& history, bool shared, bool writing) {
  if (history.write.thread == COPY_UNDER_WAY && history.write.phase >= first_phase_of_block) {
    fail("access to the target of a copy that has not been waited for");
  }
  if (races(history.write, shared)) {
    fail("race with another thread's write");
  }
  if (writing) {
    if (races(history.read, shared)) {
      fail("race with another thread's read");
    }
    history.write = {phase, uint16_t(thread)};
  } else if (shared && history.write.phase < first_phase_of_block) {
    fail("read of uninitialised shared memory");
  } else if (!races(history.read, shared)) {
    history.read = {phase, uint16_t(thread)};
  } else if (history.read.phase == phase) {
    history.read.thread = SEVERAL_THREADS;
  }
}

// `site` identifies the instruction, if its bank conflicts count.
inline void check_access(const void* pointer, size_t bytes, bool writing, const void* site) {
  const char* const address = static_cast<const char*>(pointer);
  if (size_t(address - stacks[thread]) < STACK_BYTES) {
    return;
  }
  for (int number = 0; number < launch.region_count; ++number) {
    const Region& region = launch.regions[number];
    const size_t offset = address - region.start;
    if (offset >= region.bytes || offset + bytes > region.bytes) {
      continue;
    }
    if (region.writable) {
      const int shift = region.cell_bytes / 2;  // of 1, 2 or 4 bytes
      for (size_t cell = offset >> shift; cell << shift < offset + bytes; ++cell) {
        record(histories[number][cell], region.shared, writing);
      }
    } else if (writing) {
      fail("write to a read-only argument");
    }
    if (launch.counts_conflicts && region.shared && site) {
      sites[site].bytes = bytes;
      sites[site].addresses[thread % WARP].push_back(uintptr_t(address));
    }
    return;
  }
  fail(writing ? "write out of bounds" : "read out of bounds");
}

bool is_shared(const void* address) {
  const Region& shared = launch.regions[0];
  return size_t(static_cast<const char*>(address) - shared.start) < shared.bytes;
}

void expect_aligned(const void* address, int bytes) {
  if (uintptr_t(address) % bytes) {
    fail("misaligned access");
  }
}

void mark_target(const Copy& copy, Touch touch) {
  const Region& shared = launch.regions[0];
  const int first = (copy.target - shared.start) / shared.cell_bytes;
  for (int cell = 0; launch.checked && cell < copy.bytes / shared.cell_bytes; ++cell) {
    histories[0][first + cell].write = touch;
  }
}

// The banks serve 128 bytes at once: those of the whole warp, or of a half or a quarter of it if
// the accesses are wider. Different words of one bank take a pass each.
void count_conflicts() {
  for (auto& [_, site] : sites) {
    const int words = std::max<int>(site.bytes / 4, 1);
    const int together = std::max(WARP / words, 1);
    size_t turns = 0;
    for (const auto& addresses : site.addresses) {
      turns = std::max(turns, addresses.size());
    }
    for (size_t turn = 0; turn < turns; ++turn) {
      for (int first = 0; first < WARP; first += together) {
        std::vector<uintptr_t> banks[BANKS];
        size_t passes = 1;
        for (int lane = first; lane < first + together; ++lane) {
          for (int i = 0; i < words && turn < site.addresses[lane].size(); ++i) {
            const uintptr_t word = site.addresses[lane][turn] / 4 + i;
            auto& bank = banks[word % BANKS];
            if (std::find(bank.begin(), bank.end(), word) == bank.end()) {
              bank.push_back(word);
              passes = std::max(passes, bank.size());
            }
          }
        }
        launch.conflicts += passes - 1;
      }
    }
  }
  sites.clear();
}

// ldmatrix.m8n8.x4: lane 8m + r gives row r of matrix m, which has 8x8 elements of 16 bits. Lane
// 4g + t gets elements 2t and 2t + 1 of row g of each matrix, or of its transpose.
void load_matrices(Fiber* lanes) {
  for (int lane = 0; lane < WARP; ++lane) {
    uint16_t elements[4][2];
    for (int matrix = 0; matrix < 4; ++matrix) {
      for (int i = 0; i < 2; ++i) {
        int row = lane / 4, column = lane % 4 * 2 + i;
        if (lanes[0].collective.variant) {
          std::swap(row, column);
        }
        const void* line = lanes[8 * matrix + row].collective.first;
        elements[matrix][i] = static_cast<const uint16_t*>(line)[column];
      }
    }
    memcpy(lanes[lane].collective.result, elements, sizeof(elements));
  }
}

// mma.m16n8k8 for TF32, whose lowest 13 bits it ignores, and mma.m16n8k16 for bfloat16.
void multiply(Fiber* lanes) {
  const bool is_bfloat16 = lanes[0].collective.variant;
  float a[16][16], b[8][16];
  const auto unpack = [&](uint32_t word, float* line, int place) {
    if (is_bfloat16) {
      line[2 * place] = __builtin_bit_cast(float, word << 16);
      line[2 * place + 1] = __builtin_bit_cast(float, word & 0xffff0000u);
    } else {
      line[place] = __builtin_bit_cast(float, word & ~0x1fffu);
    }
  };
  for (int lane = 0; lane < WARP; ++lane) {
    const Collective& operands = lanes[lane].collective;
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = static_cast<const uint32_t*>(operands.first)[i];
      unpack(word, a[lane / 4 + i % 2 * 8], lane % 4 + i / 2 * 4);
    }
    for (int i = 0; i < 2; ++i) {
      unpack(static_cast<const uint32_t*>(operands.second)[i], b[lane / 4], lane % 4 + i * 4);
    }
  }
  for (int lane = 0; lane < WARP; ++lane) {
    float* const sums = static_cast<float*>(lanes[lane].collective.result);
    for (int k = 0; k < (is_bfloat16 ? 16 : 8); ++k) {
      for (int i = 0; i < 4; ++i) {
        sums[i] += a[lane / 4 + i / 2 * 8][k] * b[lane % 4 * 2 + i % 2][k];
      }
    }
  }
}

// Runs a warp up to the block's next barrier. What its lanes do together orders nothing else.
void run_warp(unsigned first) {
  const unsigned end = std::min(first + WARP, launch.threads);
  const Collective& leader = fibers[first].collective;
  do {
    for (unsigned number = first; number < end && !*fault; ++number) {
      resume(number);
      const Collective& own = fibers[number].collective;
      if (!*fault && (own.site != leader.site || (own.kind && end - first < WARP))) {
        snprintf(fault, fault_capacity, "divergent warp, in thread %u of block %u", number, block);
      }
    }
    if (!*fault && leader.kind != Collective::NONE) {
      (leader.kind == Collective::MULTIPLY ? multiply : load_matrices)(fibers + first);
    }
  } while (!*fault && leader.kind != Collective::NONE);
  count_conflicts();
}

void run_block() {
  first_phase_of_block = phase + 1;
  for (unsigned number = 0; number < launch.threads; ++number) {
    fibers[number].copies.clear();
  }
  do {
    ++phase;
    for (unsigned first = 0; first < launch.threads && !*fault; first += WARP) {
      run_warp(first);
    }
    for (unsigned number = 0; number < launch.threads && !*fault; ++number) {
      if (fibers[number].barrier != fibers[0].barrier) {
        snprintf(fault, fault_capacity, "divergent barrier, between threads 0 and %u of block %u",
                 number, block);
      }
    }
  } while (!*fault && fibers[0].barrier != 0);
}

// CuPy compiles with -ftz=true, so subnormal numbers count as zero.
class FlushToZero {
#ifdef __x86_64__
  const unsigned saved = __builtin_ia32_stmxcsr();

 public:
  FlushToZero() { __builtin_ia32_ldmxcsr(saved | 0x8040); }
  ~FlushToZero() { __builtin_ia32_ldmxcsr(saved); }
#endif
};

}  // namespace

extern "C" {

// Leaves `message` empty, or describes the first fault.
void emulator_launch(Launch* request, char* message, size_t capacity) {
  pthread_mutex_lock(&one_launch_at_a_time);
  [[maybe_unused]] const FlushToZero flush;
  launch = *request;
  fault = message;
  fault_capacity = capacity;
  *fault = 0;
  phase = launch.conflicts = 0;
  for (int number = 0; number < launch.region_count; ++number) {
    const Region& region = launch.regions[number];
    const size_t cells = launch.checked && region.writable ? region.bytes / region.cell_bytes : 0;
    histories[number] = static_cast<History*>(calloc(cells + 1, sizeof(History)));
  }
  for (; fibers_made < launch.threads; ++fibers_made) {
    make_fiber(fibers_made);
  }
  for (block = 0; block < launch.blocks && !*fault; ++block) {
    run_block();
  }
  if (*fault) {
    fibers_made = 0;  // some are stuck in the middle of the kernel
  }
  for (int number = 0; number < launch.region_count; ++number) {
    free(histories[number]);
  }
  request->conflicts = launch.conflicts;
  pthread_mutex_unlock(&one_launch_at_a_time);
}

unsigned emulator_thread() { return thread; }
unsigned emulator_block() { return block; }
unsigned emulator_block_size() { return launch.threads; }

void emulator_barrier(int line) { pause_at(line); }
void emulator_illegal_instruction() { fail("an instruction that this card does not have"); }

#define CALLER __builtin_return_address(0)

void emulator_start_copy(char* target, const char* source, int bytes, bool inside) {
  expect_aligned(target, bytes);
  expect_aligned(source, bytes);
  if (!is_shared(target) || (inside && is_shared(source))) {
    fail("an asynchronous copy that is not from global to shared memory");
  }
  if (launch.checked) {
    check_access(target, bytes, true, CALLER);
    if (inside) {
      check_access(source, bytes, false, nullptr);
    }
  }
  const Copy copy = {target, inside ? source : nullptr, bytes, fibers[thread].groups};
  memset(target, 0xff, bytes);  // NaN
  mark_target(copy, {phase, COPY_UNDER_WAY});
  fibers[thread].copies.push_back(copy);
}

void emulator_commit_copies() { ++fibers[thread].groups; }

// Other threads may rely on the data only after a barrier, so they count as written just now.
void emulator_wait_for_copies(int pending) {
  auto& copies = fibers[thread].copies;
  for (; !copies.empty() && copies[0].group < fibers[thread].groups - pending; copies.pop_front()) {
    const Copy& copy = copies[0];
    copy.source ? memcpy(copy.target, copy.source, copy.bytes) : memset(copy.target, 0, copy.bytes);
    mark_target(copy, {phase, uint16_t(thread)});
  }
}

void emulator_load_matrices(const void* line, unsigned* words, bool transposes) {
  expect_aligned(line, 16);
  if (!is_shared(line)) {
    fail("a load of matrices from outside shared memory");
  }
  if (launch.checked) {
    check_access(line, 16, false, CALLER);
  }
  pause_at(0, {Collective::LOAD_MATRICES, CALLER, transposes, line, nullptr, words});
}

void emulator_multiply(const unsigned* a, const unsigned* b, float* c, bool is_bfloat16) {
  pause_at(0, {Collective::MULTIPLY, CALLER, is_bfloat16, a, b, c});
}

#define ACCESS_HOOKS(bytes)                                                               \
  void __tsan_read##bytes(char* address) { check_access(address, bytes, false, CALLER); } \
  void __tsan_write##bytes(char* address) { check_access(address, bytes, true, CALLER); }
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)

void __tsan_read_range(char* address, size_t bytes) { check_access(address, bytes, false, CALLER); }
void __tsan_write_range(char* address, size_t bytes) { check_access(address, bytes, true, CALLER); }
void __tsan_init() {}

void __ubsan_handle_out_of_bounds_abort() { fail("array index out of bounds"); }
void __ubsan_handle_type_mismatch_v1_abort() { fail("misaligned access"); }
void __ubsan_handle_add_overflow_abort() { fail("signed overflow"); }
void __ubsan_handle_sub_overflow_abort() { fail("signed overflow"); }
void __ubsan_handle_mul_overflow_abort() { fail("signed overflow"); }
void __ubsan_handle_negate_overflow_abort() { fail("signed overflow"); }
void __ubsan_handle_divrem_overflow_abort() { fail("integer division by zero"); }
}
