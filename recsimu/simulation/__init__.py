"""The `Simulator`, the stepping loop, and the Gymnasium environments."""
