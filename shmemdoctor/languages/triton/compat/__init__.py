"""Every touch of the private parts of Triton. Each shim probes for the feature that it needs."""
