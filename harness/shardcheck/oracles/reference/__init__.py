"""The reference: the same program with FSDP hollowed out, run in lock-step."""
