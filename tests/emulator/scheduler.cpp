// Runs a kernel one block at a time, with a fiber for each thread, and checks what it does.
//
// Checked kernels are built with -fsanitize=thread and parts of -fsanitize=undefined, but without
// the sanitizers' libraries. The hooks that the compiler calls are defined here, so every load and
// store is held against the launch's own arrays and against a record of who last touched it.

#include <pthread.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

namespace {

constexpr int MAX_THREADS = 1024;
constexpr int MAX_REGIONS = 513;  // shared memory, and 4 KiB of pointers
constexpr size_t STACK_BYTES = 1 << 16;
constexpr uint16_t SEVERAL_THREADS = 0xffff;

// These two are filled in by _scheduler.py.
struct Region {
  char* start;
  size_t bytes;
  int writable;
  int shared;
};

struct Launch {
  void (*kernel)(void**);
  void** arguments;
  Region* regions;
  int region_count;
  int checked;
  unsigned blocks;
  unsigned threads;
};

// A phase is the time between two barriers of one block. Phases count up from 1 through a launch.
struct Touch {
  uint32_t phase;
  uint16_t thread;
};

// One for each four bytes of a writable region.
struct History {
  Touch write;
  Touch read;
};

struct Fiber {
  jmp_buf context;
  int barrier;  // the line at which it waits, or 0 once it has returned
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
int votes, last_votes;
char* fault;
size_t fault_capacity;

[[noreturn]] void fail(const char* what) {
  snprintf(fault, fault_capacity, "%s, in thread %u of block %u", what, thread, block);
  _longjmp(scheduler, 1);
}

void pause_at(int barrier) {
  fibers[thread].barrier = barrier;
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

inline void check_access(char* address, size_t bytes, bool writing) {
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
      for (size_t word = offset / 4; word * 4 < offset + bytes; ++word) {
        record(histories[number][word], region.shared, writing);
      }
    } else if (writing) {
      fail("write to a read-only argument");
    }
    return;
  }
  fail(writing ? "write out of bounds" : "read out of bounds");
}

void run_block() {
  first_phase_of_block = phase + 1;
  do {
    ++phase;
    last_votes = votes;
    votes = 0;
    for (unsigned number = 0; number < launch.threads && !*fault; ++number) {
      resume(number);
      if (!*fault && fibers[number].barrier != fibers[0].barrier) {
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
void emulator_launch(const Launch* request, char* message, size_t capacity) {
  pthread_mutex_lock(&one_launch_at_a_time);
  [[maybe_unused]] const FlushToZero flush;
  launch = *request;
  fault = message;
  fault_capacity = capacity;
  *fault = 0;
  phase = 0;
  for (int number = 0; number < launch.region_count; ++number) {
    const Region& region = launch.regions[number];
    const size_t words = launch.checked && region.writable ? region.bytes / 4 : 0;
    histories[number] = static_cast<History*>(calloc(words + 1, sizeof(History)));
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
  pthread_mutex_unlock(&one_launch_at_a_time);
}

unsigned emulator_thread() { return thread; }
unsigned emulator_block() { return block; }
unsigned emulator_block_size() { return launch.threads; }

int emulator_barrier(int line, int vote) {
  votes |= vote != 0;
  pause_at(line);
  return last_votes;
}

#define ACCESS_HOOKS(bytes)                                                       \
  void __tsan_read##bytes(char* address) { check_access(address, bytes, false); } \
  void __tsan_write##bytes(char* address) { check_access(address, bytes, true); }
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)

void __tsan_read_range(char* address, size_t bytes) { check_access(address, bytes, false); }
void __tsan_write_range(char* address, size_t bytes) { check_access(address, bytes, true); }
void __tsan_init() {}

void __ubsan_handle_out_of_bounds_abort() { fail("array index out of bounds"); }
void __ubsan_handle_type_mismatch_v1_abort() { fail("misaligned access"); }
void __ubsan_handle_add_overflow_abort() { fail("signed overflow"); }
void __ubsan_handle_sub_overflow_abort() { fail("signed overflow"); }
void __ubsan_handle_mul_overflow_abort() { fail("signed overflow"); }
void __ubsan_handle_negate_overflow_abort() { fail("signed overflow"); }
void __ubsan_handle_divrem_overflow_abort() { fail("integer division by zero"); }
}
