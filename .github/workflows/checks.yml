name: checks

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: checks-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # As CONTRIBUTING.md installs it. `.ci/run` adds the CUDA builds, the other platforms and the engines.
  lint-and-test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    env:
      BITFOLD_CUDA: "off"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: pip install scikit-build-core cmake ninja
      - run: pip install --no-build-isolation -e ".[dev]"
      - run: .ci/run lint
      - run: pytest
