// Runs CUDA blocks one after another, with a fibre for each thread.
//
// It is built to make mistakes show. A warp runs as far as it can before the next one starts, and
// the order of threads and blocks can be reversed, so a missing barrier gives a wrong result.
// Shared memory starts as NaN. An asynchronous copy writes NaN at once, and its data only when it
// is waited for. It checks indexing and arithmetic, not speed or the memory model.
#include <setjmp.h>
#include <ucontext.h>

#include <cstdlib>
#include <deque>
#include <map>
#include <vector>

#include "cuda_runtime.h"
#include "tensor_core.h"
#include "trace.h"

constexpr size_t kMaxThreads = 1024, kStackBytes = 128 * 1024;
// What a kernel gets without asking, an H100's most, and the stretch after it that is watched.
constexpr size_t kUsualShared = 48 * 1024, kMaxShared = 227 * 1024, kSharedGuard = 48 * 1024;

namespace dcgp::cuda {
alignas(16) char shared_memory[kMaxShared + kSharedGuard];
}

namespace emulator {
namespace {

using dcgp::cuda::shared_memory;

enum class State { ready, at_barrier, at_exchange, done };

struct Copy {
  void* to;
  const void* from;
  int bytes, valid, group;
};

struct Fibre {
  jmp_buf resume;
  std::vector<char> stack;
  State state;
  int exchanges, groups;
  std::deque<Copy> copies;
};

Fibre fibres[kMaxThreads];
jmp_buf scheduler;
const std::function<void()>* running;
const char* first_fault;
unsigned lanes_served;
std::map<const void*, size_t> allowed_shared;
Words offers[kMaxThreads / kWarp][2][kWarp];  // a lane may be one exchange ahead of the others

// swapcontext makes a system call on every switch, so it only serves to start a fibre.
__attribute__((noinline)) void pause(State state) {
  fibres[threadIdx.x].state = state;
  if (!_setjmp(fibres[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

void fibre_main() {
  for (;;) {
    (*running)();
    if (!fibres[threadIdx.x].copies.empty()) fault("a thread ended with copies in flight");
    pause(State::done);
  }
}

__attribute__((noinline)) void resume(unsigned thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  Fibre& fibre = fibres[threadIdx.x];
  if (!fibre.stack.empty()) _longjmp(fibre.resume, 1);
  fibre.stack.resize(kStackBytes);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {fibre.stack.data(), 0, kStackBytes};
  makecontext(&start, fibre_main, 0);
  setcontext(&start);
}

// Runs a warp until it stops for the rest of the block.
State run_warp(unsigned warp, bool reversed) {
  Fibre* lanes = fibres + warp * kWarp;
  do {
    for (int i = 0; i < kWarp; ++i) resume(warp * kWarp + (reversed ? kWarp - 1 - i : i));
    if (trace.listener) trace.settle();
    for (int i = 1; i < kWarp; ++i)
      if (lanes[i].state != lanes[0].state) fault("the lanes of a warp wait in different places");
  } while (lanes[0].state == State::at_exchange && !first_fault);
  return lanes[0].state;
}

void run_block(unsigned threads, size_t shared_bytes, bool reversed) {
  std::memset(shared_memory, 0xff, shared_bytes);
  for (unsigned i = 0; i < threads; ++i) fibres[i].exchanges = fibres[i].groups = 0;
  const unsigned warps = threads / kWarp;
  for (unsigned done = 0; done < warps && !first_fault;) {
    for (unsigned i = 0; i < warps; ++i)
      done += run_warp(reversed ? warps - 1 - i : i, reversed) == State::done;
    if (done % warps) fault("some threads ended while others wait at a barrier");
  }
}

}  // namespace

void fault(const char* message) { first_fault = first_fault ? first_fault : message; }

int shared_limit() {
  const char* bytes = std::getenv("DCGP_EMULATOR_SHARED");
  return bytes ? min(std::atoi(bytes), int(kMaxShared)) : kMaxShared;
}

cudaError_t allow_shared(const void* kernel, int bytes) {
  if (bytes > shared_limit()) return "the card has less shared memory";
  allowed_shared[kernel] = bytes;
  return cudaSuccess;
}

bool is_allowed(const void* kernel, size_t bytes) {
  return bytes <= max(kUsualShared, min(allowed_shared[kernel], size_t(shared_limit())));
}

void barrier() { pause(State::at_barrier); }

const Words* exchange(const void* offer, size_t bytes) {
  Words* all = offers[threadIdx.x / kWarp][fibres[threadIdx.x].exchanges++ % 2];
  std::memcpy(all[threadIdx.x % kWarp], offer, bytes);
  pause(State::at_exchange);
  return all;
}

void multiply(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], Format format) {
  if (trace.listener) {
    format == Format::tf32 ? trace.found.tf32 += 4 * 8 : trace.found.bf16 += 4 * 16;
    return;
  }
  uint32_t offer[10] = {a[0], a[1], a[2], a[3], b[0], b[1]};
  std::memcpy(offer + 6, c, sizeof c);
  const Words* lanes = exchange(offer, sizeof offer);
  static float product[kRows][kColumns];  // the first lane to go on works it out for all
  if (lanes_served++ % kWarp == 0)
    format == Format::tf32 ? multiply_offers<8>(product, lanes)
                           : multiply_offers<16>(product, lanes);
  const int lane = threadIdx.x % kWarp;
  for (int e = 0; e < 4; ++e) c[e] = product[lane / 4 + e / 2 * 8][lane % 4 * 2 + e % 2];
}

void touch(const void* address, int bytes, const void* site) {
  const size_t offset = uintptr_t(address) - uintptr_t(shared_memory);
  if (offset < sizeof shared_memory && trace.listener)
    trace.accesses[threadIdx.x % kWarp].push_back({site, int(offset), bytes});
}

void start_copy(void* to, const void* from, int bytes, int valid) {
  touch(to, bytes, __builtin_return_address(0));
  if (uintptr_t(to) % bytes || uintptr_t(from) % bytes) fault("misaligned asynchronous copy");
  if (valid < 0 || valid > bytes) fault("an asynchronous copy's source is larger than its target");
  std::memset(to, 0xff, bytes);
  fibres[threadIdx.x].copies.push_back({to, from, bytes, valid, fibres[threadIdx.x].groups});
}

void commit_copies() { ++fibres[threadIdx.x].groups; }

void wait_copies(int pending) {
  Fibre& fibre = fibres[threadIdx.x];
  auto& copies = fibre.copies;
  for (; !copies.empty() && copies.front().group < fibre.groups - pending; copies.pop_front()) {
    std::memset(copies.front().to, 0, copies.front().bytes);
    std::memcpy(copies.front().to, copies.front().from, copies.front().valid);
  }
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* entry,
                   const std::function<void()>& kernel) {
  const unsigned blocks = config.gridDim.x, threads = config.blockDim.x;
  const size_t bytes = config.dynamicSmemBytes;
  if (blocks == 0 || blocks > INT32_MAX || threads == 0 || threads > kMaxThreads)
    return "invalid launch configuration";
  if (config.gridDim.y * config.gridDim.z * config.blockDim.y * config.blockDim.z != 1 ||
      threads % kWarp)
    return "the emulator runs only one-dimensional launches of whole warps";

  const bool reversed = std::getenv("DCGP_EMULATOR_REVERSED");
  running = &kernel;
  first_fault = nullptr;
  lanes_served = 0;
  std::memset(shared_memory + bytes, 0xff, kSharedGuard);
  auto run = [&](unsigned block) {
    blockIdx.x = block;
    if (!first_fault) run_block(threads, bytes, reversed);
  };
  if (trace.listener)
    trace.sample(entry, blocks, threads, bytes, run);
  else
    for (unsigned i = 0; i < blocks; ++i) run(reversed ? blocks - 1 - i : i);
  if (std::count(shared_memory + bytes, shared_memory + bytes + kSharedGuard, char(0xff)) !=
      kSharedGuard)
    fault("a write past the end of shared memory");
  if (first_fault)
    for (Fibre& fibre : fibres) fibre = {};
  return first_fault;
}

}  // namespace emulator

#pragma GCC visibility push(default)
extern "C" void emulator_trace(emulator::Listener listener, int most_blocks) {
  emulator::trace.listener = listener;
  emulator::trace.most_blocks = most_blocks;
}
#pragma GCC visibility pop

// Code that is built with -fsanitize=thread calls these before each load and store.
#define WATCH(name, bytes, ...)                                   \
  extern "C" void __tsan_##name(void* address, ##__VA_ARGS__) {   \
    emulator::touch(address, bytes, __builtin_return_address(0)); \
  }
#define WATCH_BOTH(bytes) WATCH(read##bytes, bytes) WATCH(write##bytes, bytes)
WATCH_BOTH(1) WATCH_BOTH(2) WATCH_BOTH(4) WATCH_BOTH(8) WATCH_BOTH(16);
WATCH(read_range, size, size_t size) WATCH(write_range, size, size_t size);
extern "C" void __tsan_init() {}
extern "C" void __tsan_vptr_update(void*, void*) {}
extern "C" char __tsan_atomic8_load(const char* address, int) { return *address; }
