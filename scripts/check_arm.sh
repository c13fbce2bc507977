#!/usr/bin/env bash
# Cross-compiles the CPU kernels and their threads for 64-bit Arm, and checks them under qemu.
# It needs Debian's g++-aarch64-linux-gnu and qemu-user.
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir -p build/arm

# The flags that change results are those of setup.py.
compile() {
  aarch64-linux-gnu-g++ -std=c++17 -pthread -fopenmp-simd -ffp-contract=off -fno-math-errno -Wall \
    -DDCGP_ISA=portable -DDCGP_BACKEND=portable_backend "$@"
}
compile -O3 -c csrc/cpu/backend.cpp -o build/arm/backend.o &
compile -O3 -c csrc/cpu/pool.cpp -o build/arm/pool.o
compile -O1 -c tests/native/kernels.cpp -o build/arm/kernels.o
compile -O1 -static tests/native/pool.cpp build/arm/pool.o -o build/arm/pool
wait $!
compile -static build/arm/{kernels,backend,pool}.o -o build/arm/kernels

qemu-aarch64 build/arm/kernels
for check in once order denormals; do
  qemu-aarch64 build/arm/pool "$check"
done
echo "The threads pass."
