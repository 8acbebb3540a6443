name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, macos-15]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95.0 --profile minimal && rustup default 1.95.0
      - run: cargo test --workspace --locked

      - if: runner.os == 'Linux'
        uses: mamba-org/setup-micromamba@v2
      - name: Vulkan, on lavapipe
        if: runner.os == 'Linux'
        run: |
          micromamba create --yes --prefix "$RUNNER_TEMP/mesa" --override-channels --channel conda-forge mesa-lavapipe=26.2.3
          sudo apt-get update && sudo apt-get install --yes libvulkan1
          echo "VK_DRIVER_FILES=$RUNNER_TEMP/mesa/share/vulkan/icd.d/lvp_icd.x86_64.json" >>"$GITHUB_ENV"
      - name: The GPU gives the processor's bits
        run: |
          cargo run --locked -- doctor --report
          DELTAFIN_TEST_PORTABLE=1 cargo test --workspace --locked --test kernels
          cargo test --workspace --locked -- --ignored on_gpu --skip odd_geometries

      - run: cargo build --release --locked --bin deltafin
      - run: tar -czf "deltafin-$RUNNER_OS-$RUNNER_ARCH.tar.gz" LICENSE -C target/release deltafin
      - uses: actions/upload-artifact@v4
        with:
          name: deltafin-${{ runner.os }}-${{ runner.arch }}
          path: deltafin-*.tar.gz
