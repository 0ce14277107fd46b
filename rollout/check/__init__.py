"""The product's promises, run on the machine at hand: `lorasync check`."""
