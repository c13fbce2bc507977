// The worker threads, which all instruction sets share. Each calling thread has its own.
//
// A job is cut into pieces, and a thread claims a piece before it begins it. The caller takes all
// that is unclaimed, so it never waits for a worker that has not begun. A piece must therefore give
// the same result on any thread. Denormals are flushed to zero within it.
#pragma once

#include "../params.h"

namespace dcgp::pool {

// A reference to a function, which must neither throw nor start a job.
template <class... Arguments>
class Task {
 public:
  template <class Body>
  DCGP_INLINE explicit Task(const Body* body)
      : body_(body), call_([](const void* erased, Arguments... arguments) {
          (*static_cast<const Body*>(erased))(arguments...);
        }) {}

  DCGP_INLINE void operator()(Arguments... arguments) const { call_(body_, arguments...); }

 private:
  const void* body_;
  void (*call_)(const void*, Arguments...);
};

// Calls piece(0) ... piece(count - 1) on at most so many threads, the caller among them.
void run(int threads, Index count, Task<Index> piece);

// Calls work(slot, i) in parallel, each followed by merge(slot, i) in the order of i. The slot is
// below `threads`, and is i's alone until it has been merged.
void run_ordered(int threads, Index count, Task<int, Index> work, Task<int, Index> merge);

// Within a piece, a number below the job's `threads` that no other running piece has. It differs
// from run to run, so it may choose scratch space, but never a partial sum.
int thread_index();

}  // namespace dcgp::pool
