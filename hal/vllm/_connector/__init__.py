"""The parts of `hal.vllm.connector`."""
