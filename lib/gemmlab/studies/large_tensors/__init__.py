"""Large tensor study: correctness near 2^31 elements, and each library's integer width."""
