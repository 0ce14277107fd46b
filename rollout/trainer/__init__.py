"""The trainer's side: scoring a rollout again, and saying why the scores differ if they do."""
