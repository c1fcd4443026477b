"""What bench/compare and bench/targets are made of; docs/performance.md has the method."""
