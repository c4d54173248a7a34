"""Jobs, and the experiments that each one runs. `jobs` and `targets` import no torch."""
