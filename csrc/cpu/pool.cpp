// The worker threads. Pieces are dealt to the threads in turn, so on a quiet machine the same
// thread meets the same data in each job. One that has done its share takes from the others'.
#include "pool.h"

#include <pthread.h>
#include <time.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace dcgp::pool {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr int kMaxThreads = 256;
constexpr auto kPatience = 500us;  // a thread that has waited for so long goes to sleep
constexpr auto kSpin = 5us;        // a worker that has been idle for so long offers its core
constexpr Clock::duration kMinRest = 2ms, kMaxRest = 128ms;

// Kernel values underflow all the time, and denormals are slow. Restores the thread's setting.
class FlushDenormals {
#if defined(__x86_64__)
  const unsigned previous_ = _mm_getcsr();

 public:
  FlushDenormals() { _mm_setcsr(previous_ | 0x8040); }  // flush to zero, denormals are zero
  ~FlushDenormals() { _mm_setcsr(previous_); }
#elif defined(__aarch64__)
  uint64_t previous_;

 public:
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(previous_));
    asm volatile("msr fpcr, %0" : : "r"(previous_ | 1 << 24));
  }
  ~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(previous_)); }
#endif
};

// Waits without sleeping, and tells whether `ready` came true in time. A thread on which a job
// depends must not yield, as it might not get its core back for a whole time slice.
template <class Ready>
bool comes_soon(Ready ready, bool may_yield = false) {
  if (ready()) return true;
  for (const auto start = Clock::now(); !ready();) {
    const auto waited = Clock::now() - start;
    if (waited > kPatience) return false;
    if (may_yield && waited > kSpin) std::this_thread::yield();
#ifdef __x86_64__
    _mm_pause();
#endif
  }
  return true;
}

// Where one thread waits for a condition on atomics. Whoever makes it true then calls `wake`.
class Waiter {
 public:
  template <class Ready>
  void sleep_until(Ready ready) {
    std::unique_lock lock(mutex_);
    for (asleep_ = true; !ready(); asleep_ = true) woken_.wait(lock);
    asleep_ = false;
  }

  // Tells whether the thread was asleep.
  bool wake() {
    if (!asleep_ || !asleep_.exchange(false)) return false;
    mutex_.lock();  // it is either before its check, or waiting
    mutex_.unlock();
    woken_.notify_one();
    return true;
  }

 private:
  std::atomic<bool> asleep_{false};
  std::mutex mutex_;
  std::condition_variable woken_;
};

// A worker that loses its core within a piece holds the job up for a whole time slice, which costs
// more than its help gains. So it then rests, for twice as long each time that this soon recurs.
class BackOff {
 public:
  // Starts to compare the time that this thread runs with the time that passes.
  void watch() { since_ = Clock::now(), had_run_ = running_time(); }

  void rest_if_core_is_shared() {
    const auto now = Clock::now();
    const auto passed = now - since_, lost = passed - (running_time() - had_run_);
    if (lost > kPatience && lost > passed / 4) {
      rest_ = now - rested_ < kMaxRest ? std::min(2 * rest_, kMaxRest) : kMinRest;
      std::this_thread::sleep_for(rest_);
      rested_ = Clock::now();
    }
    watch();
  }

 private:
  static Clock::duration running_time() {
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
  }

  Clock::time_point since_ = Clock::now(), rested_;
  Clock::duration had_run_ = running_time(), rest_ = kMinRest;
};

// The pieces that were dealt to one thread. The job's thread count is in the same atomic word, so
// that a worker that comes late cannot join a job that is for fewer threads.
struct Share {
  uint64_t unclaimed : 48, threads : 16;
};

thread_local int own_index = 0;

// What a caller, whose index is zero, has in common with its workers.
class Pool {
 public:
  void run(int threads, Index count, Task<Index> piece) {
    piece_ = &piece, count_ = count, unfinished_ = count;
    for (int i = 0; i < threads; ++i)
      seats_[i].share = Share{uint64_t(dealt_to(i, threads)), uint64_t(threads)};
    for (int i = 1; i < threads; ++i) seats_[i].waiter.wake();
    take_pieces(0, threads);
    auto finished = [&] { return unfinished_ == 0; };
    if (!comes_soon(finished)) seats_[0].waiter.sleep_until(finished);
  }

  // A worker's life.
  void serve(int index) {
    [[maybe_unused]] const FlushDenormals flush;
    own_index = index;
    Seat& seat = seats_[index];
    auto wanted = [&] { return seat.share.load().unclaimed || closed_; };
    for (BackOff back_off; !closed_;) {
      if (!comes_soon(wanted, true)) {
        seat.waiter.sleep_until(wanted);
        back_off.watch();
      }
      const bool was_last = take_pieces(index, seat.share.load().threads);
      if (was_last && seats_[0].waiter.wake()) back_off.rest_if_core_is_shared();
    }
  }

  void close() {
    closed_ = true;
    for (Seat& seat : seats_) seat.waiter.wake();
  }

 private:
  struct alignas(128) Seat {
    std::atomic<Share> share{Share{}};
    Waiter waiter;
  };

  Index dealt_to(int owner, int threads) const { return ceil_div(count_ - owner, threads); }

  // Runs all that it can claim, and tells whether that finished the job. The job cannot end while
  // one of its pieces is claimed, and only then may a worker read `piece_` and `count_`.
  bool take_pieces(int index, int threads) {
    Index taken = 0;
    for (int turn = 0; turn < threads; ++turn) {
      const int owner = (index + turn) % threads;
      std::atomic<Share>& share = seats_[owner].share;
      for (Share seen = share; seen.unclaimed && index < int(seen.threads);) {
        if (!share.compare_exchange_weak(seen, Share{seen.unclaimed - 1u, seen.threads})) continue;
        (*piece_)(owner + (dealt_to(owner, seen.threads) - seen.unclaimed) * seen.threads);
        ++taken, seen = share;
      }
    }
    return taken && (unfinished_ -= taken) == 0;
  }

  Seat seats_[kMaxThreads];
  std::atomic<bool> closed_{false};
  alignas(128) const Task<Index>* piece_ = nullptr;
  Index count_ = 0;
  std::atomic<Index> unfinished_{0};
};

// A calling thread's workers. They start when they are first needed, and end after it does. Nobody
// joins them, so they cannot hold up the exit of a process.
class Workers {
 public:
  ~Workers() { pool_->close(); }

  void run(int threads, Index count, Task<Index> piece) {
    for (; started_ < threads; ++started_) {
      try {
        std::thread(&Pool::serve, pool_, started_).detach();
      } catch (const std::system_error&) {
        // The system allows no more threads. The others take this one's share.
      }
    }
    pool_->run(threads, count, piece);
  }

 private:
  const std::shared_ptr<Pool> pool_ = std::make_shared<Pool>();
  int started_ = 1;
};

thread_local std::unique_ptr<Workers> own_workers;

// The child of a fork has none of the workers, and their locks may be held. It starts afresh.
[[maybe_unused]] const int kForgetsAfterFork =
    pthread_atfork(nullptr, nullptr, [] { static_cast<void>(own_workers.release()); });

}  // namespace

void run(int threads, Index count, Task<Index> piece) {
  [[maybe_unused]] const FlushDenormals flush;
  threads = lesser(lesser(threads, kMaxThreads), count);
  if (threads <= 1) {
    for (Index i = 0; i < count; ++i) piece(i);
    return;
  }
  if (!own_workers) own_workers = std::make_unique<Workers>();
  own_workers->run(threads, count, piece);
}

// A thread whose turn to merge does not come soon leaves its result in its slot, and all stop. The
// caller merges what was left, and starts them again.
void run_ordered(int threads, Index count, Task<int, Index> work, Task<int, Index> merge) {
  [[maybe_unused]] const FlushDenormals flush;
  std::vector<int> slots(threads);  // by i % threads, as no more than that are unmerged
  for (std::atomic<Index> merged{0}; merged < count;) {
    std::atomic<Index> next{merged.load()};
    std::atomic<bool> stalled{false};
    auto fill = [&](Index slot) {
      for (Index i; !stalled && (i = next++) < count; merged = i + 1) {
        work(slot, i);
        if (!comes_soon([&] { return merged == i; })) {
          slots[i % threads] = slot, stalled = true;
          return;
        }
        merge(slot, i);
      }
    };
    run(threads, threads, Task<Index>(&fill));
    for (; merged < lesser(next, count); ++merged) merge(slots[merged % threads], merged);
  }
}

int thread_index() { return own_index; }

}  // namespace dcgp::pool
