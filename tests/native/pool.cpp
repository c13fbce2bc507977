// Checks csrc/cpu/pool.cpp on its own. The argument names a check, and one that hangs has failed.
//
//   c++ -std=c++17 -O1 -pthread -fsanitize=thread tests/native/pool.cpp csrc/cpu/pool.cpp
#include "../../csrc/cpu/pool.h"

#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cassert>
#include <chrono>
#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

using namespace dcgp;
using namespace std::chrono_literals;
using std::this_thread::sleep_for;

template <class Body>
void run(int threads, Index count, Body body) {
  pool::run(threads, count, pool::Task<Index>(&body));
}

// Calls the body once on each of so many threads, as no piece ends until all have begun.
template <class Body>
void on_all(int threads, Body body) {
  std::atomic<int> begun{0};
  run(threads, threads, [&](Index) {
    body();
    for (++begun; begun < threads;) sleep_for(100us);
  });
}

// The thread count goes up and down, and some jobs find the workers asleep or resting.
void each_piece_runs_once() {
  for (int job = 0; job < 3000; ++job) {
    const int threads = 1 + job * 3 % 5;
    std::vector<int> runs(job % 23), in_use(threads);
    run(threads, runs.size(), [&](Index i) {
      assert(in_use.at(pool::thread_index())++ == 0);
      if (job % 37 == 0) sleep_for(i % 4 * 300us);
      ++runs.at(i);
      --in_use[pool::thread_index()];
    });
    for (int count : runs) assert(count == 1);
    if (job % 100 == 0) sleep_for(2ms);
  }
}

void merges_keep_their_order() {
  for (int job = 0; job < 60; ++job) {
    const int threads = 1 + job % 4;
    std::vector<Index> slots(threads, -1);
    Index merged = 0;
    auto work = [&](int slot, Index i) {
      assert(slots.at(slot) == -1);
      if (i % 7 == job % 9) sleep_for(2ms);  // longer than the others wait for their turns
      slots[slot] = i;
    };
    auto merge = [&](int slot, Index i) {
      assert(i == merged++ && slots.at(slot) == i);
      slots[slot] = -1;
    };
    pool::run_ordered(threads, job, pool::Task<int, Index>(&work), pool::Task<int, Index>(&merge));
    assert(merged == job);
  }
}

void callers_do_not_mix() {
  std::vector<std::thread> callers;
  for (auto check : {each_piece_runs_once, merges_keep_their_order, each_piece_runs_once})
    callers.emplace_back(check);
  for (std::thread& caller : callers) caller.join();
}

std::atomic<bool> stopped{false};

void a_stopped_worker_holds_nothing_up() {
  pthread_t threads[2];
  on_all(2, [&] { threads[pool::thread_index()] = pthread_self(); });
  sleep_for(100ms);
  signal(SIGUSR1, [](int) {
    for (stopped = true;;) pause();
  });
  pthread_kill(threads[1], SIGUSR1);
  while (!stopped) sleep_for(1ms);
  each_piece_runs_once();
  merges_keep_their_order();
}

void a_child_has_workers_of_its_own() {
  on_all(3, [] {});
  if (fork() == 0) {
    alarm(60);
    on_all(3, [] {});
    exit(0);
  }
  on_all(3, [] {});
  int status = -1;
  wait(&status);
  assert(status == 0);
}

void only_pieces_flush_denormals() {
  auto flushes = [] {
    volatile float small = 1e-30f, product = small * 1e-10f;
    return product == 0;
  };
  for (int threads : {1, 3}) on_all(threads, [&] { assert(flushes()); });
  assert(!flushes());
}

int main(int, char** arguments) {
  const std::map<std::string, std::function<void()>> checks = {
      {"once", each_piece_runs_once},           {"order", merges_keep_their_order},
      {"callers", callers_do_not_mix},          {"stopped", a_stopped_worker_holds_nothing_up},
      {"fork", a_child_has_workers_of_its_own}, {"denormals", only_pieces_flush_denormals},
  };
  alarm(120);
  checks.at(arguments[1])();
}
