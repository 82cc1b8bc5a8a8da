"""The policy protocol, the baselines, the trained agents, and ONNX export."""
