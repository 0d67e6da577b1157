name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  ci:
    runs-on: ubuntu-latest
    # In a container there is no Docker engine, so the tests use Debian's RabbitMQ.
    container:
      image: rust:1.95-bookworm
      options: --init
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      # The checkout belongs to the runner's user, not to the container's.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run
