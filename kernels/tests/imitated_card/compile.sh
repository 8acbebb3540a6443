#!/usr/bin/env bash
# Compiles the kernels' source NAME.cu to NAME.so, with a launcher for each kernel.
set -euo pipefail
name=${1%.cu}
flags=(-std=c++17 -w -O1 -march=native -ffp-contract=off -fno-strict-aliasing -include "$(dirname "$0")/card.h")
flags+=(-fsanitize=alignment,bounds -fno-sanitize-recover)
sed 's/asm(.*cvt\.f32\.f16.*/values = {_cvtsh_ss(pair), _cvtsh_ss(pair >> 16)};/' "$name.cu" >"$name.cpp"
kernels=$(g++ "${flags[@]}" -E -P "$name.cpp" | sed -n '/typedef unsigned char u8;/,$p' | grep -oP 'extern "C" +void +\K\w+')
for kernel in $kernels; do
    echo "extern \"C\" void launch_$kernel(const unsigned* g, unsigned n, void** a) { imitation::launch<$kernel>(g, n, a); }"
done >>"$name.cpp"
g++ "${flags[@]}" -shared -fPIC -Wl,-Bsymbolic "$name.cpp" -o "$name.$$"
mv "$name.$$" "$name.so"
