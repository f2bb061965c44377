"""The benchmarks behind scripts/bench. docs/performance.md says what each figure means."""
