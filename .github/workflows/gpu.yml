name: GPU

# No pull_request trigger: only someone who can push here can start this, so a fork's code never
# reaches the runner. A push to a branch still shows on its pull request. No job has an `if`
# either, because GitHub counts a skipped job as passed.
on:
  push:
    branches: ["**"]
  workflow_dispatch:
    inputs:
      runner:
        description: The label of the GPU runner, instead of the variable GPU_RUNNER
        type: string
      torch-index:
        description: The URL of the index of a torch build that the runner's driver supports, instead of the variable GPU_TORCH_INDEX
        type: string

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  gpu:
    runs-on: ${{ inputs.runner || vars.GPU_RUNNER || 'gpu' }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/job
        with:
          job: gpu
          system-torch: ${{ vars.GPU_SYSTEM_TORCH || '0' }}
          torch-index: ${{ inputs.torch-index || vars.GPU_TORCH_INDEX }}
