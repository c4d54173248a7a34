name: Nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.job }}
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        job:
          - slow
          - sweep
          - properties
          - catalogue
          - origins
          - integrations
          - torch 2.8
          - torch 2.11
          - torch 2.14
          - transformers-4
          - frameworks trl
          - frameworks lightning
          - frameworks litgpt
          - frameworks torchtune
          - frameworks torchtitan
          - frameworks llamafactory
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/job
        with:
          job: ${{ matrix.job }}
