"""Many runs at once: protocols, sweeps, ablations and the demo."""
