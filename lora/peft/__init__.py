"""Reading a live PEFT model: its layers, a snapshot of an adapter, and whether it still holds that snapshot."""
