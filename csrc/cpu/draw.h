// pooled_draw, a plane at a time. The compiler vectorises the loops over a plane.
#pragma once

#include "../draw.h"
#include "matrix.h"

namespace dcgp::DCGP_ISA {

// Calls body(worker, plane), with consecutive planes on each worker.
template <class Body>
void for_each_plane(int workers, Index planes, Body body) {
  parallel_for(workers, workers, [&](Index worker) {
    const Index end = planes * (worker + 1) / workers;
    for (Index plane = planes * worker / workers; plane < end; ++plane) body(worker, plane);
  });
}

// A copy for each instruction set, so that the linker cannot hand one's code to another.
template <class T>
Index draw_saved(const Shape& s) {
  return Draw<T>::saved(s);
}

template <class T>
void draw_forward(const Call<T>& call) {
  const Draw<T> draw{call.shape};
  const Index area = draw.area(), pixels = draw.pixels(), blocks = draw.blocks();
  Winner* members = call.workspace->template take<Winner>(area * blocks);
  for (Index i = 0; i < area * blocks; ++i) members[i] = draw.member(i % blocks, i / blocks);
  const PerWorker<T> unpooled(*call.workspace, call.threads, 1, pixels);
  const PerWorker<T> unsaved(*call.workspace, call.threads, 1, blocks);

  for_each_plane(call.threads, draw.planes(), [&](Index worker, Index plane) {
    const Index first = plane % draw.moment_planes() * pixels;
    const T *mean = call.value.mean + first, *var = call.value.var + first;
    const T* noise = call.value.noise + draw.noise_plane(plane) * pixels;
    T* best = call.value.out + plane * blocks;
    T* values = area == 1 ? best : unpooled[worker].data;
#pragma omp simd
    for (Index i = 0; i < pixels; ++i) values[i] = draw.value(mean[i], var[i], noise[i]);
    if (area == 1) return;

    Winner* winners = call.value.saved
                          ? reinterpret_cast<Winner*>(call.value.saved) + plane * blocks
                          : reinterpret_cast<Winner*>(unsaved[worker].data);
#pragma omp simd
    for (Index b = 0; b < blocks; ++b) best[b] = values[members[b]], winners[b] = members[b];
    for (Index k = 1; k < area; ++k) {
      const Winner* rivals = members + k * blocks;
#pragma omp simd
      for (Index b = 0; b < blocks; ++b) {
        const Winner rival = rivals[b], winner = winners[b];
        const T value = values[rival], old = best[b];
        const bool wins = draw.beats(value, old);
        best[b] = wins ? value : old;
        winners[b] = wins ? rival : winner;
      }
    }
  });
}

// A worker takes a plane of the moments, and adds up the draws from it in order.
template <class T>
void draw_backward(const Call<T>& call) {
  const Draw<T> draw{call.shape};
  const Index pixels = draw.pixels(), blocks = draw.blocks(), step = draw.moment_planes();
  const PerWorker<T> scratch(*call.workspace, call.threads, 1, blocks);

  for_each_plane(call.threads, step, [&](Index worker, Index source) {
    const T* var = call.value.var + source * pixels;
    T* slopes = scratch[worker].data;
    for (Index plane = source; plane < draw.planes(); plane += step) {
      const T* noise = call.value.noise + draw.noise_plane(plane) * pixels;
      const T* upstream = call.grad.out + plane * blocks;
      auto add_at = [&](auto at) {
        if (T* dmean = call.grad.mean)
          for (Index b = 0; b < blocks; ++b) dmean[source * pixels + at(b)] += upstream[b];
        if (T* dvar = call.grad.var) {
#pragma omp simd
          for (Index b = 0; b < blocks; ++b)  // apart from the scatter, so that it is vectorised
            slopes[b] = upstream[b] * draw.by_var(var[at(b)], noise[at(b)]);
          for (Index b = 0; b < blocks; ++b) dvar[source * pixels + at(b)] += slopes[b];
        }
      };
      if (draw.area() == 1) {
        add_at([](Index b) { return b; });
      } else {
        const Winner* winners = reinterpret_cast<Winner*>(call.value.saved) + plane * blocks;
        add_at([=](Index b) { return winners[b]; });
      }
    }
  });
}

}  // namespace dcgp::DCGP_ISA
