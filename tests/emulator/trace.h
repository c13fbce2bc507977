// What a launch would do, from a sample of its blocks or from none. Its results are not computed.
#pragma once

#include <dlfcn.h>

#include <map>
#include <numeric>
#include <vector>

#include "cuda_runtime.h"

namespace emulator {

// As `Launch` in __init__.py. Addresses count from the start of the library.
struct Launch {
  int64_t entry, blocks, threads, shared_bytes;
  int64_t tf32, bf16, fma;       // multiply-adds, scaled up from the sample
  int64_t weight_bytes;          // that its threads read of packed matrices
  int64_t passes, least_passes;  // through shared memory, as it is and without bank conflicts
  int64_t ways, site;            // the worst conflict, and its instruction
};

using Listener = void (*)(const Launch*);

struct Access {
  const void* site;
  int offset, bytes;
};

inline int64_t in_library(const void* address) {
  Dl_info info;
  return dladdr(address, &info) ? uintptr_t(address) - uintptr_t(info.dli_fbase) : 0;
}

struct Trace {
  static constexpr int kBanks = 32, kAlike = 4;
  Listener listener;
  int most_blocks;
  Launch found;
  std::vector<Access> accesses[kWarp];  // of each lane, since its warp last met

  // One instruction of a warp. 128 bytes' worth of lanes are served together, in as many passes
  // as their busiest bank has different words. What is over 16 bytes wide takes several.
  void serve(const Access* (&lanes)[kWarp], const Access& any) {
    const int width = std::clamp(any.bytes, 4, 16), together = 4 * kBanks / width;
    for (int first = 0; first < kWarp; first += together) {
      int words[kBanks], count = 0, load[kBanks] = {}, ways = 0;
      for (int lane = first; lane < first + together; ++lane)
        for (int i = 0; lanes[lane] && i < width / 4; ++i) {
          const int word = lanes[lane]->offset / 4 + i;
          if (std::count(words, words + count, word)) continue;
          words[count++] = word;
          ways = std::max(ways, ++load[word % kBanks]);
        }
      found.passes += ways * std::max(any.bytes / 16, 1);
      found.least_passes += (ways > 0) * std::max(any.bytes / 16, 1);
      if (ways > found.ways) found.ways = ways, found.site = in_library(any.site) - 1;
    }
  }

  // The lanes' n-th visits to one place in the code count as one instruction.
  void settle() {
    struct Visits {
      std::vector<const Access*> of[kWarp];
    };
    std::map<const void*, Visits> sites;
    for (int lane = 0; lane < kWarp; ++lane)
      for (const Access& access : accesses[lane]) sites[access.site].of[lane].push_back(&access);
    for (const auto& [site, visits] : sites)
      for (size_t n = 0;; ++n) {
        const Access *lanes[kWarp] = {}, *any = nullptr;
        for (int lane = 0; lane < kWarp; ++lane)
          if (n < visits.of[lane].size()) any = lanes[lane] = visits.of[lane][n];
        if (!any) break;
        serve(lanes, *any);
      }
    for (auto& lane : accesses) lane.clear();
  }

  // Steps of the golden ratio spread the sample over any grid. It ends early if blocks are alike.
  template <class Run>
  void sample(const void* entry, int64_t blocks, int threads, int64_t shared_bytes, Run run) {
    found = {in_library(entry), blocks, threads, shared_bytes};
    multiply_adds = weight_bytes = 0;
    int64_t stride = blocks * 0.618, done = 0, first = 0;
    while (std::gcd(stride, blocks) > 1) ++stride;
    for (bool alike = true; done < std::min<int64_t>(blocks, most_blocks);) {
      run(done * stride % blocks);
      const int64_t products = found.tf32 + found.bf16 + multiply_adds;
      if (++done == 1) first = products;
      alike &= products == done * first;
      if (alike && done == kAlike) break;
    }
    found.fma = multiply_adds, found.weight_bytes = weight_bytes;
    for (int64_t* count : {&found.tf32, &found.bf16, &found.fma, &found.weight_bytes, &found.passes,
                           &found.least_passes})
      *count = *count * blocks / std::max<int64_t>(done, 1);
    listener(&found);
  }
};

inline Trace trace;

}  // namespace emulator
