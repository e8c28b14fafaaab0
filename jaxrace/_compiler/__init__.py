"""From algorithms to compiled programs: tracing, rewriting, batching and the loop."""
