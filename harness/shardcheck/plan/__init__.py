"""What FSDP builds at full size: the wrap plan, the memory that it takes, and baselines.

`dry_run` trains a scenario on the tensors of `fake/`, while the `accountant` records its memory.
`planner` and `prediction` turn the result into the reports of `shardcheck plan` and `memory`.
`gate` compares a report with a `baseline` file. `import shardcheck` imports `gate`, so neither it
nor the modules that it imports may import torch.
"""
