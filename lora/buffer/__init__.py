"""An adapter's one flat buffer: its layout, filling it, and its copy on a device."""
