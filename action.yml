name: shardcheck
description: Check that FSDP still trains like plain PyTorch, and hold its plan against a baseline.
branding:
  icon: check-circle
  color: green

inputs:
  target:
    description: What to check, as on the command line, such as `policy.py:scenario` or `--model llama --config fsdp.yaml`.
    required: true
  baseline:
    description: The committed baseline. Without one, only training is checked.
    default: ""
  command:
    description: verify, run, plan or memory.
    default: verify
  options:
    description: More options, such as `--device cuda -n 4`.
    default: ""
  working-directory:
    description: The folder that the paths are relative to.
    default: "."
  python:
    description: The Python that has your project's dependencies, 3.11 or newer. A path is relative to working-directory.
    default: python
  install:
    description: Set to false if that Python already has shardcheck.
    default: "true"
  artifact:
    description: The name of the artifact that holds the reports; unique within a workflow run.
    default: shardcheck-report

outputs:
  exit-code:
    description: 0 pass, 1 a check failed, 2 bad input, 3 inconclusive, 4 a bug in shardcheck.
    value: ${{ steps.gate.outputs.exit-code }}
  reports:
    description: The folder that holds report.html, report.md and report.json.
    value: ${{ steps.gate.outputs.reports }}

runs:
  using: composite
  steps:
    - name: Install shardcheck
      id: install
      if: inputs.install == 'true'
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        GATE_PYTHON: ${{ inputs.python }}
      run: |
        fail() { echo "::error title=shardcheck%3A could not install::$1%0AFix: $2"; exit 2; }
        "$GATE_PYTHON" -P -c "" ||
          fail "The input python is missing, or older than 3.11." "name a newer one; a path is relative to working-directory."
        # An environment that uv makes has no pip.
        "$GATE_PYTHON" -P -m pip --version >/dev/null 2>&1 || "$GATE_PYTHON" -P -m ensurepip ||
          fail "That Python has neither pip nor ensurepip." "install shardcheck in an earlier step, and set install to false."
        # Every installed version is a constraint, so that the check runs on what the project trains with.
        pins=$(mktemp)
        trap 'rm -f "$pins"' EXIT
        "$GATE_PYTHON" -P -m pip list --format=freeze --exclude shardcheck >"$pins"
        "$GATE_PYTHON" -P -m pip install --quiet --constraint "$pins" "$GITHUB_ACTION_PATH" ||
          fail "pip could not add shardcheck without changing an installed package, or failed for another reason." "see pip's message in the log; if it names a conflict, loosen that pin."

    - name: Check
      id: gate
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        GATE_PYTHON: ${{ inputs.python }}
        GATE_COMMAND: ${{ inputs.command }}
        GATE_TARGET: ${{ inputs.target }}
        GATE_BASELINE: ${{ inputs.baseline }}
        GATE_OPTIONS: ${{ inputs.options }}
      run: '"$GATE_PYTHON" -P "$GITHUB_ACTION_PATH/ci/gate.py"'

    - name: Upload the reports
      if: ${{ !cancelled() && steps.gate.outputs.reports != '' }}
      uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.artifact }}
        path: ${{ steps.gate.outputs.reports }}
