name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: tested-versions.txt
      - run: make install
      - run: make lint
      - run: make docs
      - uses: actions/upload-artifact@v4
        with:
          name: manual
          path: site
      - run: make test

  wheel:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make wheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist
      - run: python benchmarks/installing.py --episodes 20 --updates 5

  lowest:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test-lowest
