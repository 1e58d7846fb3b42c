"""Find the fastest route for each matmul, and export it as a tuning table."""
