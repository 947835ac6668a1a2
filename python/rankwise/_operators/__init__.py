"""The hooks of `rankwise ops`. The work is done in src/operators/judge."""
