name: job
description: Run ci/job, and keep its reports.

inputs:
  job:
    description: The arguments of ci/job.
    required: true
  system-torch:
    description: 1 to use the runner's own Python and torch.
    default: "0"
  torch-index:
    description: The URL of the package index that torch comes from, if not the default one.
    default: ""

runs:
  using: composite
  steps:
    - if: inputs.system-torch != '1'
      uses: actions/setup-python@v6
      with:
        python-version: "3.11"
        cache: pip
        cache-dependency-path: ci/constraints.txt
    - if: inputs.job != 'lint' && inputs.job != 'gpu' && inputs.job != 'driver' && !startsWith(inputs.job, 'frameworks')
      shell: bash
      run: ci/install-chromium
    - shell: bash
      env:
        JOB: ${{ inputs.job }}
        SHARDCHECK_SYSTEM_TORCH: ${{ inputs.system-torch }}
        SHARDCHECK_TORCH_INDEX: ${{ inputs.torch-index }}
      run: ci/job $JOB
    - if: ${{ !cancelled() }}
      uses: actions/upload-artifact@v7
      with:
        name: reports of ${{ inputs.job }}
        path: build/reports
        if-no-files-found: ignore
