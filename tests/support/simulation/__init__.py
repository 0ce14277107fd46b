"""A real coordinator and scheduler among faults. A seed fixes the whole schedule: `simulate(seed)` repeats it."""
